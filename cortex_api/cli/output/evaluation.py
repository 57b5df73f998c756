"""Prints an evaluation report."""

import click

from cortex_api.cli.output.tables import format_cost, print_page
from cortex_api.cli.output.terminal import format_json, sanitize_text
from cortex_worker.evaluation.report import Comparison, EvaluationRun, GradedResult, Report
from cortex_worker.models.common import Page

_MAX_LISTED_FAILURES = 20  # Per run.
_VERDICTS = {
    "better": "It is better.",
    "worse": "It is worse.",
    "undecided": "Inconclusive: these cases show neither a difference nor equivalence.",
}


def print_report(report: Report, as_json: bool) -> None:
    if as_json:
        click.echo(format_json(report))
        return
    for run in report.runs:
        if failures := [case_result for case_result in run.cases if not case_result.right]:
            truncation_note = f" (the first {_MAX_LISTED_FAILURES}; --json has all)" * (
                len(failures) > _MAX_LISTED_FAILURES
            )
            click.echo(sanitize_text(f"Failed cases with {run.name}{truncation_note}:"))
            print_page(Page(data=failures[:_MAX_LISTED_FAILURES]), False, _build_failure_row)
            click.echo()
    print_page(Page(data=report.runs), False, _build_totals_row)
    if report.comparison:
        click.echo(sanitize_text(f"\n{_format_comparison(report.runs[1].name, report.comparison)}"))


def _build_failure_row(case_result: GradedResult) -> dict[str, object]:
    return {
        "case": case_result.custom_id,
        "session": case_result.session_id,
        "status": case_result.status,
        "missing": "; ".join(case_result.missing) if case_result.response else None,
        "forbidden": "; ".join(case_result.forbidden),
        "error": case_result.error,
    }


def _build_totals_row(run: EvaluationRun) -> dict[str, object]:
    return {
        "run": run.name,
        "right": f"{run.right:,} of {run.total:,} ({run.right / run.total:.0%})",
        "completed": run.completed,
        "score": f"{run.mean_score:.2f} over {run.scored:,}" if run.scored else None,
        "tokens": run.total_tokens,
        "cost": format_cost(run.cost_usd),
        "median time": None if run.median_seconds is None else f"{run.median_seconds:.1f} s",
    }


def _format_comparison(name: str, comparison: Comparison) -> str:
    difference, low, high = (
        f"{fraction * 100:+.1f}"
        for fraction in (comparison.difference, comparison.low, comparison.high)
    )
    return (
        f"{name} gains {comparison.gained:,} and loses {comparison.lost:,}: {difference} points "
        f"(95% interval {low} to {high}).\n{_VERDICTS[comparison.verdict]}"
    )
