"""Validates a task's output against its type's format, `output_schema` and `validation_notes`."""

import csv
import io
import re
from functools import partial

from pydantic import BaseModel
from pydantic_core import from_json

from cortex_worker.agents.answer.synthesis import reduce_findings
from cortex_worker.agents.context import StepContext, retry_with_smaller_prompt
from cortex_worker.agents.prompting import (
    ask_until_valid,
    build_strict_schema,
    get_remaining_bytes,
    parse_json_reply,
    render_messages,
)
from cortex_worker.base.errors import AttemptFailed, CortexError
from cortex_worker.base.json_schema import describe_violations
from cortex_worker.base.text import (
    MAX_OUTPUT_CHARS,
    extract_json_objects,
    replace_lone_surrogates,
    to_json,
)
from cortex_worker.config.task_types import TaskType
from cortex_worker.formats.text import csv_reader
from cortex_worker.llm.request import Prompt, Role
from cortex_worker.models.answer import Finding
from cortex_worker.models.files import File

# An unclosed fence matches the rest of the text, so that the rest is scanned only once.
_CODE_FENCE_PATTERN = re.compile(r"(?ms)^```[\w+-]*[ \t]*\r?\n(.*?)(?:\r?\n(```)[ \t]*\r?$|\Z)")
_VERDICT_SCHEMA = build_strict_schema(passed={"type": "boolean"}, reason={"type": "string"})


class _Verdict(BaseModel):
    passed: bool
    reason: str = ""


def _build_invalid_output_error(reason: str) -> AttemptFailed:
    return AttemptFailed(reason, code="output_invalid")


async def validate_output(ctx: StepContext, key: str, task_type: TaskType, text: str) -> str:
    """Return the output in its stored form.

    Raises AttemptFailed with the reason if it is invalid.
    """
    if len(text) > MAX_OUTPUT_CHARS:
        message = f"The output is over the limit of {MAX_OUTPUT_CHARS:,} characters."
        raise CortexError(message, code="output_too_large")
    output = normalize_output(task_type, text)
    if task_type.validation_notes:
        await _check_validation_notes(ctx, f"{key}/gate", task_type.validation_notes, output)
    if task_type.format == "file" and not any(
        file.task_id == ctx.step.name for file in await ctx.store.list_files()
    ):
        await ctx.store.save_file(File(name=f"{task_type.name}.txt", content=output.encode()))
    return output


def normalize_output(task_type: TaskType, text: str) -> str:
    if task_type.format in ("text", "md", "file"):
        return text
    blocks = [body for body, is_closed in _CODE_FENCE_PATTERN.findall(text) if is_closed]
    # Drop the prose around a single fence only if the prose cannot be part of the output.
    is_wrapped = len(blocks) == 1 and (
        task_type.format != "code" or _CODE_FENCE_PATTERN.match(text.strip())
    )
    body = blocks[0] if is_wrapped else text
    if task_type.format == "json":
        return _normalize_json(task_type, body)
    if task_type.format == "csv":
        _check_csv(body)
    return body


def _normalize_json(task_type: TaskType, text: str) -> str:
    try:
        value = from_json(text, allow_inf_nan=False)
    except ValueError as error:
        objects = list(extract_json_objects(text))
        # A complete object inside a malformed list or object is a fragment, not the output.
        if len(objects) != 1 or text[: text.find("{")].count("[") or text.lstrip().startswith("{"):
            raise _build_invalid_output_error(f"The output is not JSON: {error}.") from None
        value, text = objects[0], replace_lone_surrogates(to_json(objects[0]))
    schema = task_type.output_schema
    if schema is not None and (schema_errors := describe_violations(value, schema)):
        raise _build_invalid_output_error(f"The output does not match its schema. {schema_errors}")
    return text.strip()


def _check_csv(text: str) -> None:
    try:
        field_counts = [len(row) for row in csv_reader(io.StringIO(text), strict=True) if row]
    except csv.Error as error:
        raise _build_invalid_output_error(f"The output is not CSV: {error}.") from None
    for row_number, field_count in enumerate(field_counts, start=1):
        if field_count != field_counts[0]:
            raise _build_invalid_output_error(
                f"CSV row {row_number} has {field_count} fields, "
                f"and the first has {field_counts[0]}."
            )


async def _check_validation_notes(ctx: StepContext, key: str, notes: str, output: str) -> None:
    build_messages = partial(render_messages, "gate", notes=notes, instruction=ctx.step.instruction)

    async def request_verdict(max_prompt_bytes: int) -> _Verdict:
        target_bytes = get_remaining_bytes(max_prompt_bytes, build_messages(findings=[]))
        findings = await reduce_findings(
            ctx, [Finding(ctx.step.name, output)], target_bytes, notes, key
        )
        prompt = Prompt(build_messages(findings=findings), schema=_VERDICT_SCHEMA)
        return await ask_until_valid(
            ctx, key, Role.GATE, prompt, partial(parse_json_reply, _Verdict)
        )

    verdict = await retry_with_smaller_prompt(
        ctx.resources.gateway.get_max_prompt_bytes(Role.GATE), request_verdict
    )
    if not verdict.passed:
        raise AttemptFailed(f"The output was rejected: {verdict.reason}", code="output_rejected")
