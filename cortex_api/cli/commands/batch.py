"""`cortex batch`."""

import sys
from functools import partial
from pathlib import Path
from typing import Any

import click

from cortex_api.cli import options
from cortex_api.cli.backend import Backend, run_with_backend
from cortex_api.cli.batch_input import file_options, read_batch_items
from cortex_api.cli.options import common_options, config_option, model_option, parse_options
from cortex_api.cli.output.batches import (
    ResultDestination,
    find_unfinished_batch,
    format_batch_summary,
    get_exit_code,
    print_batch,
    wait_for_batch,
    warn_of_skipped_items,
)
from cortex_api.cli.output.tables import format_cost, print_page
from cortex_api.cli.output.terminal import format_json
from cortex_worker.base.errors import Conflict, InvalidRequest
from cortex_worker.models.batches import Batch, BatchFilter, BatchSubmission, BatchSubmitOptions
from cortex_worker.models.sessions import IdempotencyKeyInput, Resumption
from cortex_worker.models.states import BatchStatus
lazy from cortex_worker.engine import DEV

_submission_options = options.combine_options(
    click.argument("file", type=click.Path(path_type=Path)),
    click.option("--template", help='Request template, such as "Report on {store}".'),
    file_options,
    options.user_option,
    options.run_options,
    click.option("--key", help="Idempotency key. Resubmitting with it queues nothing."),
)
_output_options = options.combine_options(
    click.option(
        "--output", "-o", type=click.Path(path_type=Path), help="Output file or directory."
    ),
    click.option(
        "--format",
        type=click.Choice(["jsonl", "csv", "folder"]),
        help="[default: inferred from --output]",
    ),
)
_batch_id_argument = click.argument("batch_id")


@click.group()
def batch() -> None:
    """Run a file of requests and export the results."""


async def _submit_batch(backend: Backend, submission: BatchSubmission, key: str | None) -> Batch:
    try:
        return await backend.services.batches.submit(submission, key)
    except Conflict as error:
        if error.code != "idempotency_conflict":
            raise
        message = f"--key {key!r} was already used with other rows or options. Use a new key."
        raise Conflict(message, code=error.code) from None


def _build_submission(file: Path, arguments: dict[str, Any]) -> BatchSubmission:
    batch_options = parse_options(BatchSubmitOptions, arguments)
    return BatchSubmission(
        **dict(batch_options), items=read_batch_items(file, batch_options, arguments).items
    )


@batch.command()
@_submission_options
@common_options
def submit(file: Path, path: Path | None, as_json: bool, **arguments: Any) -> None:
    """Queue the rows of a JSON Lines, CSV or xlsx FILE, and print the batch's id."""
    submission, key = (
        _build_submission(file, arguments),
        parse_options(IdempotencyKeyInput, arguments).key,
    )

    async def submit_batch(backend: Backend) -> None:
        new_batch = await _submit_batch(backend, submission, key)
        click.echo(format_json(new_batch) if as_json else new_batch.batch_id)
        click.echo(format_batch_summary(new_batch), err=True)
        if backend.embedded and not new_batch.status.finished:
            click.echo(
                f"To run it, start `cortex dev` or run: cortex batch resume {new_batch.batch_id}",
                err=True,
            )

    run_with_backend(path, submit_batch, owner=DEV)


@batch.command()
@_submission_options
@_output_options
@model_option
@common_options
def run(file: Path, model: str | None, path: Path | None, as_json: bool, **arguments: Any) -> None:
    """Submit FILE, show progress and write the results. Rerun to resume after an interruption."""
    submission, key = (
        _build_submission(file, arguments),
        parse_options(IdempotencyKeyInput, arguments).key,
    )
    output = ResultDestination.from_options(arguments["output"], arguments["format"])
    if output.path and output.path.resolve() == file.resolve():
        raise InvalidRequest(f"--output would overwrite the input file {file}. Use another path.")

    async def run_batch(backend: Backend) -> int:
        batches, unfinished_batch = backend.services.batches, None
        if not key:
            user_id, fingerprint = submission.user_id, submission.fingerprint
            unfinished_batch = await find_unfinished_batch(
                backend, user_id, lambda candidate: candidate.fingerprint == fingerprint
            )
        if unfinished_batch and unfinished_batch.status is BatchStatus.PAUSED:
            warn_of_skipped_items(await batches.resume(unfinished_batch.batch_id))
        started_batch = unfinished_batch or await _submit_batch(backend, submission, key)
        click.echo(
            f"batch {started_batch.batch_id}{', from where it stopped' * bool(unfinished_batch)}",
            err=True,
        )
        final_batch = await wait_for_batch(backend, started_batch.batch_id, should_run=True)
        await output.write_results(backend, final_batch)
        if output.path:
            print_batch(final_batch, as_json)
        else:
            click.echo(format_batch_summary(final_batch), err=True)
        return get_exit_code(final_batch)

    sys.exit(run_with_backend(path, run_batch, model))


@batch.command("list")
@click.option("--status", type=click.Choice([str(status) for status in BatchStatus]))
@options.user_option
@click.option("--schedule")
@options.paging_options
@common_options
def list_batches(path: Path | None, as_json: bool, **arguments: Any) -> None:
    """List batches, newest first."""
    filters = parse_options(BatchFilter, arguments)
    print_page(
        run_with_backend(path, lambda backend: backend.services.batches.find(filters)),
        as_json,
        lambda listed_batch: {
            "batch": listed_batch.batch_id,
            "created": listed_batch.created_at,
            "status": listed_batch.status,
            "user": listed_batch.user_id,
            "ended": f"{listed_batch.finished_item_count:,} of {listed_batch.total:,}",
            "cost": format_cost(listed_batch.cost_usd),
        },
    )


@batch.command()
@_batch_id_argument
@common_options
def status(batch_id: str, path: Path | None, as_json: bool) -> None:
    """Show a batch's status, and its report if it has one."""
    print_batch(
        run_with_backend(path, lambda backend: backend.services.batches.get(batch_id)), as_json
    )


@batch.command()
@_batch_id_argument
@common_options
def watch(batch_id: str, path: Path | None, as_json: bool) -> None:
    """Show progress until the batch finishes or needs user action.

    Exits 0 only if the batch is completed.
    """
    final_batch = run_with_backend(
        path, partial(wait_for_batch, batch_id=batch_id, should_run=False)
    )
    print_batch(final_batch, as_json)
    sys.exit(get_exit_code(final_batch))


@batch.command()
@_batch_id_argument
@_output_options
@config_option
@click.option("--json", "as_json", is_flag=True, help="The same as --format jsonl.")
def results(batch_id: str, path: Path | None, as_json: bool, **arguments: Any) -> None:
    """Write every item's result, in input order."""
    output = ResultDestination.from_options(
        arguments["output"], "jsonl" if as_json else arguments["format"]
    )

    async def write_results(backend: Backend) -> None:
        stored_batch = await backend.services.batches.get(batch_id)
        await output.write_results(backend, stored_batch)
        click.echo(format_batch_summary(stored_batch), err=True)

    run_with_backend(path, write_results)


@batch.command()
@_batch_id_argument
@common_options
def pause(batch_id: str, path: Path | None, as_json: bool) -> None:
    """Stop starting new items. Running items finish."""
    print_batch(
        run_with_backend(path, lambda backend: backend.services.batches.pause(batch_id)), as_json
    )


@batch.command()
@_batch_id_argument
@common_options
def cancel(batch_id: str, path: Path | None, as_json: bool) -> None:
    """Cancel unfinished items and abort their in-flight calls."""
    print_batch(
        run_with_backend(path, lambda backend: backend.services.batches.cancel(batch_id)), as_json
    )


def _resume_or_retry(
    is_retry: bool,
    batch_id: str,
    model: str | None,
    path: Path | None,
    as_json: bool,
    **arguments: Any,
) -> None:
    """Resume or retry batch `batch_id`. In embedded mode, also run it in this process."""
    resumption = parse_options(Resumption, arguments)

    async def resume_batch(backend: Backend) -> int:
        batches = backend.services.batches
        if is_retry:
            resumed_batch = await batches.retry(
                batch_id, resumption, include_unknown_outcomes=arguments["include_unknown_outcomes"]
            )
        else:
            resumed_batch = await batches.resume(batch_id, resumption)
        warn_of_skipped_items(resumed_batch)
        if backend.embedded:
            final_batch = await wait_for_batch(backend, batch_id, should_run=True)
            resumed_batch = resumed_batch.model_copy(update=dict(final_batch))
        print_batch(resumed_batch, as_json)
        return get_exit_code(resumed_batch) if backend.embedded else 0

    sys.exit(run_with_backend(path, resume_batch, model))


_resume_options = options.combine_options(
    _batch_id_argument, options.budget_options, model_option, common_options
)


@batch.command()
@_resume_options
def resume(**arguments: Any) -> None:
    """Resume a batch that is paused, or whose process has exited."""
    _resume_or_retry(False, **arguments)


@batch.command()
@_resume_options
@click.option(
    "--include-unknown-outcomes",
    is_flag=True,
    help="Also retry items with tool_outcome_unknown. Their tool calls are sent again.",
)
def retry(**arguments: Any) -> None:
    """Rerun the unfinished steps of each item that did not complete."""
    _resume_or_retry(True, **arguments)
