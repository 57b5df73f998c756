"""Renders the templates in prompts/, and repeats a model call until its reply is valid."""

from collections.abc import Callable, Sequence
from functools import cache

from jinja2 import Environment, PackageLoader, StrictUndefined, Template
from pydantic import BaseModel, JsonValue, ValidationError

from cortex_worker.agents.context import StepContext
from cortex_worker.base.errors import CortexError, format_validation_error
from cortex_worker.base.text import (
    allocate_fair_shares,
    count_bytes,
    extract_json_objects,
    to_json,
    truncate_to_bytes,
    truncate_with_marker,
)
from cortex_worker.llm.request import ContextExceeded, Message, Prompt, Role
from cortex_worker.models.calls import Reply

MAX_REPAIR_ATTEMPTS = 2
_MAX_REJECTED_REPLY_BYTES = 4000  # The limit when a rejected reply is sent back to the model.

_TEMPLATES = Environment(
    loader=PackageLoader("cortex_worker.agents", "prompts"),
    undefined=StrictUndefined,
    trim_blocks=True,
    auto_reload=False,
)


@cache
def _load_template(name: str) -> Template:
    return _TEMPLATES.get_template(f"{name}.jinja")


def render_prompt(template_name: str, **values: object) -> str:
    return _load_template(template_name).render(values).strip()


def render_messages(template_name: str, **values: object) -> list[Message]:
    """Render the `system` and `user` blocks of a template as two messages."""
    template = _load_template(template_name)
    context = template.new_context(values, shared=True)  # Without Jinja's globals.
    return [
        {"role": role, "content": "".join(template.blocks[role](context)).strip()}
        for role in ("system", "user")
    ]


def measure_messages(messages: Sequence[Message]) -> int:
    return sum(
        count_bytes(message["content"] or "")
        + count_bytes(to_json(message.get("tool_calls", "")))
        + 32
        for message in messages
    )


def get_remaining_bytes(max_prompt_bytes: int, messages: Sequence[Message]) -> int:
    """Return the bytes left for reducible content after the fixed `messages`."""
    if (remaining_bytes := max_prompt_bytes - measure_messages(messages)) < 500:
        raise ContextExceeded(
            f"The prompt needs over {measure_messages(messages):,} bytes that cannot be reduced, "
            f"and the model's limit is {max_prompt_bytes:,}. Use a shorter request or a larger "
            "`context_window`."
        )
    return remaining_bytes


def build_correction_messages(rejected_text: str, reason: str) -> list[Message]:
    excerpt = truncate_to_bytes(rejected_text, _MAX_REJECTED_REPLY_BYTES)
    content = excerpt if excerpt == rejected_text else f"{excerpt}\n[The rest is not shown.]"
    return [
        {"role": "assistant", "content": content if content.strip() else "(no answer)"},
        {"role": "user", "content": render_prompt("correction", reason=reason)},
    ]


def require_reply_text(reply: Reply) -> str:
    reply.require_complete()
    if not reply.text.strip():
        raise CortexError("There are no tools here; answer in text.", code="output_empty")
    return reply.text


async def ask_until_valid[T](
    ctx: StepContext,
    key: str,
    role: Role,
    prompt: Prompt,
    parse_reply: Callable[[str], T],
    provider: str | None = None,
    adjust_retry: Callable[[Prompt, str], Prompt] = lambda retry_prompt, rejected_text: (
        retry_prompt
    ),
) -> T:
    """Call the model until `parse_reply` accepts the reply, with MAX_REPAIR_ATTEMPTS retries.

    `parse_reply` rejects a reply by raising CortexError, whose message is sent to the model.
    """
    original_prompt, attempt = prompt, 0
    while True:
        reply = await ctx.ask_model(f"{key}/{attempt}", role, prompt, provider)
        try:
            return parse_reply(require_reply_text(reply))
        except CortexError as error:
            if (attempt := attempt + 1) > MAX_REPAIR_ATTEMPTS:
                raise
            messages = [
                *original_prompt.messages,
                *build_correction_messages(reply.text, str(error)),
            ]
            prompt = adjust_retry(original_prompt._replace(messages=messages), reply.text)


def parse_json_reply[ModelT: BaseModel](
    model_class: type[ModelT], text: str, *alternative_keys: str
) -> ModelT:
    """Parse the last JSON object in `text` that has the first field of `model_class`.

    An object with one of `alternative_keys` also matches. It may be bare, fenced or in prose.
    """
    key = next(iter(model_class.model_fields))
    keys = {key, *alternative_keys}
    candidates = [
        value
        for value in extract_json_objects(text)
        if isinstance(value, dict) and value.keys() & keys
    ]
    try:
        if candidates:
            return model_class.model_validate_json(to_json(candidates[-1]), extra="ignore")
        reason = f'There is no whole JSON object with "{key}".'
    except ValidationError as error:
        reason = f"The JSON is wrong: {format_validation_error(error)}."
    except UnicodeError:
        reason = "The JSON holds a broken character."
    raise CortexError(reason, code="output_invalid")


def build_strict_schema(**properties: JsonValue) -> dict[str, JsonValue]:
    """Return a JSON Schema object in the strict form that providers can enforce."""
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


MAX_THREAD_TURNS = 20
ThreadTurns = Sequence[tuple[str, str]]


def render_history(memory: str, turns: ThreadTurns, max_prompt_bytes: int) -> str:
    texts = [text for turn in turns for text in turn]
    byte_limits = allocate_fair_shares([count_bytes(text) for text in texts], max_prompt_bytes // 4)
    truncated_texts = list(map(truncate_with_marker, texts, byte_limits, strict=True))
    return render_prompt(
        "history",
        memory=memory,
        turns=list(zip(truncated_texts[::2], truncated_texts[1::2], strict=True)),
    )
