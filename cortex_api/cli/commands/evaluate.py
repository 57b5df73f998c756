"""`cortex eval`."""

import hashlib
import sys
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import click

from cortex_api.cli import options
from cortex_api.cli.backend import Backend, load_runtime, run_with_backend
from cortex_api.cli.batch_input import reading_options, warn_if_encoding_guessed
from cortex_api.cli.options import parse_options
from cortex_api.cli.output.batches import (
    find_unfinished_batch,
    format_batch_summary,
    wait_for_batch,
    warn_of_skipped_items,
)
from cortex_api.cli.output.evaluation import print_report
from cortex_api.cli.output.terminal import truncate_line
from cortex_api.cli.process import EXIT_INCOMPLETE
from cortex_worker.base.errors import CortexError, InvalidRequest, NotFound
from cortex_worker.config.settings import Settings
from cortex_worker.evaluation.cases import Case, read_cases
from cortex_worker.evaluation.report import EvaluationRun, Report
from cortex_worker.models.batches import Batch, BatchSubmission, BatchSubmitOptions, FileOptions
from cortex_worker.models.learning import DeltaSelection, DeltaState
from cortex_worker.models.states import BatchStatus


class Variant(NamedTuple):
    """The config, model and submission for one run of the cases."""

    name: str
    submission: BatchSubmission
    path: Path | None
    model: str | None = None
    # Overrides the environment, because fleet workers can use only their own config.
    embedded: bool = False

    def run_action[T](self, action: Callable[[Backend], Awaitable[T]]) -> T:
        return run_with_backend(self.path, action, self.model, embedded=self.embedded)

    def compute_fingerprint(self) -> str:
        """Return a string that changes with the config, so one run never mixes two configs."""
        if Settings.load().api_url and not self.embedded:
            return self.submission.fingerprint
        config = load_runtime(self.path, self.model, embedded=self.embedded).config
        agents = (agent_config.model_dump_json() for agent_config in config.agent_configs)
        skills = (
            skill.compute_digest()
            for agent_config in config.agent_configs
            for skill in agent_config.agent.skills
        )
        return "".join([self.submission.fingerprint, *agents, *skills])


@click.command("eval")
@click.argument("file", metavar="CASES", type=click.Path(path_type=Path))
@click.option("--against", type=click.Path(path_type=Path), help="A second config, to compare.")
@click.option(
    "--with-delta", "names", multiple=True, metavar="NAME", help="A learned type, to compare."
)
@click.option(
    "--at-least",
    type=click.FloatRange(0, 1),
    metavar="SHARE",
    default=1.0,
    show_default=True,
    help="Exit 0 only if at least this fraction of the last run's cases pass.",
)
@click.option("--template", help='Request template, such as "Report on {store}".')
@reading_options
@options.agent_option
@options.user_option
@options.model_option
@options.common_options
def evaluate(
    file: Path,
    against: Path | None,
    names: tuple[str, ...],
    at_least: float,
    model: str | None,
    path: Path | None,
    as_json: bool,
    **arguments: Any,
) -> None:
    """Run the requests in CASES, and count the answers that state the expected facts.

    Rerun the command to resume after an interruption.
    """
    batch_options = parse_options(BatchSubmitOptions, arguments, keep_going=True)
    cases = _load_cases(file, batch_options, parse_options(FileOptions, arguments))
    submission = BatchSubmission(**dict(batch_options), items=[case.item for case in cases])
    variants = [Variant(model or str(path or "current"), submission, path, model)]
    if against and names:
        raise InvalidRequest("--against cannot be combined with --with-delta.")
    if names:
        type_names = parse_options(DeltaSelection, {"names": names}).names
        variants[0].run_action(partial(_require_unapplied, type_names))
        trial_submission = submission.model_copy(update={"try_types": type_names})
        variants.append(Variant(f"with {', '.join(names)}", trial_submission, path, model))
    if against:
        variants.append(Variant(str(against), submission, against, embedded=True))
    batches = zip(variants, _find_or_submit_batches(variants), strict=True)
    report = Report.from_runs(
        [
            variant.run_action(partial(_run_evaluation, variant.name, batch_id, cases))
            for variant, batch_id in batches
        ]
    )
    print_report(report, as_json)
    last_run = report.runs[-1]
    sys.exit(0 if last_run.right / last_run.total >= at_least else EXIT_INCOMPLETE)


def _load_cases(
    file: Path, batch_options: BatchSubmitOptions, file_options: FileOptions
) -> list[Case]:
    cases, guessed_encoding = read_cases(file, batch_options, file_options)
    warn_if_encoding_guessed(file, guessed_encoding)
    if trivial_case_ids := ", ".join(
        str(case.item.custom_id) for case in cases if case.has_answer_in_request
    ):
        click.echo(
            f"Repeating the request would pass these cases: {truncate_line(trivial_case_ids, 200)}",
            err=True,
        )
    return cases


async def _require_unapplied(names: tuple[str, ...], backend: Backend) -> None:
    for name in names:
        if (await backend.services.delta.get(name)).state is DeltaState.APPLIED:
            raise InvalidRequest(f"{name} is applied, so both runs would have it. Roll it back.")


def _find_or_submit_batches(variants: list[Variant]) -> list[str]:
    """Return the batch IDs of the interrupted evaluation, or else submit new batches.

    The batches are the evaluation's only state. Both are queued before either runs, and the
    second's metadata has the first's ID, so either unfinished batch identifies the other.
    """
    baseline, *other_variants = variants
    digest = hashlib.sha256(
        "".join(variant.compute_fingerprint() for variant in variants).encode()
    ).hexdigest()

    async def find_variant_batch(backend: Backend) -> Batch | None:
        user_id = baseline.submission.user_id
        return await find_unfinished_batch(
            backend, user_id, lambda batch: batch.metadata.get("eval") == digest
        )

    def submit_variant(variant: Variant, key: str | None = None, **labels: str) -> str:
        submission = variant.submission.model_copy(update={"metadata": {"eval": digest, **labels}})
        return variant.run_action(
            lambda backend: backend.services.batches.submit(submission, key)
        ).batch_id

    unfinished_batch = next(
        filter(None, (variant.run_action(find_variant_batch) for variant in variants)), None
    )
    batch_id = (
        str(unfinished_batch.metadata.get("against", unfinished_batch.batch_id))
        if unfinished_batch
        else None
    )
    if batch_id and baseline.run_action(partial(_is_gradable, batch_id)):
        click.echo("Resuming the interrupted evaluation.", err=True)
    else:
        batch_id = submit_variant(baseline)
    return [
        batch_id,
        *(
            submit_variant(variant, f"eval:{batch_id}", against=batch_id)
            for variant in other_variants
        ),
    ]


async def _is_gradable(batch_id: str, backend: Backend) -> bool:
    try:
        status = (await backend.services.batches.get(batch_id)).status
    except NotFound:  # The batch was pruned.
        return False
    return status not in (BatchStatus.CANCELLING, BatchStatus.CANCELLED)


async def _run_evaluation(
    name: str, batch_id: str, cases: list[Case], backend: Backend
) -> EvaluationRun:
    batches = backend.services.batches
    click.echo(f"{name}: batch {batch_id}{', in this process' * bool(backend.embedded)}", err=True)
    if (batch := await batches.get(batch_id)).status is BatchStatus.PAUSED:
        warn_of_skipped_items(await batches.resume(batch_id))
    if not batch.status.finished:
        batch = await wait_for_batch(backend, batch_id, should_run=True)
    if not batch.status.finished or batch.status is BatchStatus.CANCELLED:
        advice = "start over" if batch.status.finished else "resume it"
        raise CortexError(
            f"{format_batch_summary(batch)}\nNothing was graded. Rerun the command to {advice}."
        )
    results = [result async for result_page in batches.results(batch_id) for result in result_page]
    return EvaluationRun.from_results(name, batch_id, cases, results)
