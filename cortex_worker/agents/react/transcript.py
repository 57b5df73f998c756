"""A task's message history, fitted to a prompt limit. `read_more` pages through truncated text."""

import itertools
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple

from cortex_worker.agents.prompting import (
    build_correction_messages,
    get_remaining_bytes,
    measure_messages,
    render_messages,
    render_prompt,
)
from cortex_worker.base.text import (
    allocate_fair_shares,
    count_bytes,
    parse_json_object,
    truncate_to_bytes,
)
from cortex_worker.builtin_tools.skills import INSTRUCTIONS_PREFIX
from cortex_worker.config.skills import READ_SKILL
from cortex_worker.llm.request import Message
from cortex_worker.models.answer import Finding
from cortex_worker.models.calls import Reply, ToolRequest

READ_MORE = "read_more"
LONG_LOOP_TURNS = 10  # A task within the default `max_iterations` is never a long loop.
_NOTES = "notes"
_TRUNCATION_MARKER_BYTES = 220
_PAGE_CHARS = 4_000_000
TextRenderer = Callable[[str], str]
# A text, or the name of a text and the offset of a page in it.
CallResult = str | tuple[str, int]


class FittedMessages(NamedTuple):
    messages: list[Message]
    is_paged: bool  # Some text is omitted, and `read_more` can return it.
    # Cache writes cost extra, which pays off only if the prompt is append-only.
    is_growing: bool


class _MessageGroup:
    """Messages that embed named texts. They are built and measured once, unless truncated."""

    def __init__(
        self,
        build_messages: Callable[[TextRenderer], list[Message]],
        names: Sequence[str],
        render_text: TextRenderer,
    ) -> None:
        self.build_messages, self.names, self._render_text = build_messages, names, render_text

    @cached_property
    def messages(self) -> list[Message]:
        return self.build_messages(self._render_text)

    @cached_property
    def size(self) -> int:
        return measure_messages(self.messages)


class Transcript:
    def __init__(
        self, texts: dict[str, str], inputs: Sequence[str], **template_values: object
    ) -> None:
        """`texts` maps names to texts: "request", "instruction" and each name in `inputs`."""
        self._texts, self._initial_names = dict(texts), list(texts)
        self._template_values = {"inputs": inputs, **template_values}
        # The source and offset of each result that is a page of another text.
        self._pages: dict[str, tuple[str, int]] = {}
        self._result_numbers = itertools.count(len(texts))
        self._newest_names: Sequence[str] = []
        self._turns: list[_MessageGroup] = []
        self._compacted_turn_count = 0
        # Maps a skill's instructions to the name of the first result that loaded them.
        self._skills: dict[str, str] = {}
        self._rebuild_opening()

    def _rebuild_opening(self) -> None:
        has_notes = _NOTES in self._texts
        uncompacted_names = {name for turn in self._turns for name in turn.names}
        skill_names = [name for name in self._skills.values() if name not in uncompacted_names]
        template_values = self._template_values | {
            "has_notes": has_notes,
            "loaded_skills": skill_names,
        }
        self._opening = _MessageGroup(
            lambda render_text: render_messages("task", render_text=render_text, **template_values),
            self._initial_names + skill_names + [_NOTES] * has_notes,
            self._render_text,
        )
        self._truncated_openings: dict[int, _MessageGroup] = {}

    def add_calls(self, reply: Reply, results: Sequence[CallResult]) -> None:
        names = self._newest_names = [f"result:{next(self._result_numbers)}" for _ in results]
        for name, call, result in zip(names, reply.tool_calls, results, strict=True):
            if isinstance(result, tuple):
                self._pages[name] = source, start = result
                result = self._texts[source][start : start + _PAGE_CHARS]
            elif call.name == READ_SKILL and result.startswith(INSTRUCTIONS_PREFIX):
                self._skills.setdefault(result, name)
            self._texts[name] = result
        calls = [_serialize_call(call) for call in reply.tool_calls]
        assistant_message = {
            "role": "assistant",
            "content": reply.text or None,
            "tool_calls": calls,
        }

        def build_messages(render_text: TextRenderer) -> list[Message]:
            tool_messages = (
                {"role": "tool", "tool_call_id": call.id, "content": render_text(name) or "(empty)"}
                for call, name in zip(reply.tool_calls, names, strict=True)
            )
            return [assistant_message | reply.echo, *tool_messages]

        self._turns.append(_MessageGroup(build_messages, names, self._render_text))

    def add_rejection(self, reply: Reply, reason: str) -> None:
        self._turns.append(
            _MessageGroup(
                lambda _: build_correction_messages(reply.text, reason), (), self._render_text
            )
        )

    def add_user_message(self, text: str) -> None:
        """Append a filler assistant message, then `text` as a user message.

        Some providers reject a user message that directly follows a tool message.
        """
        assistant_message = {"role": "assistant", "content": "Let me take stock."}
        messages = [assistant_message, {"role": "user", "content": text}]
        self._turns.append(_MessageGroup(lambda _: messages, (), self._render_text))

    def get_text_length(self, name: str) -> int | None:
        return len(self._texts[name]) if name in self._texts and name not in self._pages else None

    @property
    def is_long(self) -> bool:
        return self._compacted_turn_count + len(self._turns) >= LONG_LOOP_TURNS

    @property
    def turn_sizes(self) -> list[int]:
        return [turn.size for turn in self._turns]

    def get_turn_byte_limit(self, max_bytes: int) -> int:
        """Return the bytes available to turns. In a long loop, the opening gets at most half."""
        return max_bytes - min(self._opening.size, max_bytes // 2)

    def render_turns(self, turn_slice: slice, max_result_bytes: int) -> list[Finding]:
        """Return the current summary and the turns in `turn_slice`, as findings for another model.

        Each tool result is truncated to `max_result_bytes`.
        """
        findings = (
            [Finding("earlier notes", self._texts[_NOTES])] if self._compacted_turn_count else []
        )
        for number, turn in list(enumerate(self._turns, start=self._compacted_turn_count + 1))[
            turn_slice
        ]:
            messages = turn.build_messages(
                lambda name: f"({name}) {self._render_text(name, max_result_bytes)}"
            )
            findings.append(Finding(f"turn {number}", render_prompt("turn", messages=messages)))
        return findings

    def compact_turns(self, turn_count: int, notes: str) -> None:
        """Replace the oldest `turn_count` turns with `notes`.

        Loaded skills stay in the prompt, and other results remain available through `read_more`.
        """
        for name in (name for turn in self._turns[:turn_count] for name in turn.names):
            if self._pages.pop(name, None):
                del self._texts[name]
        del self._turns[:turn_count]
        self._compacted_turn_count += turn_count
        self._texts[_NOTES] = notes
        self._rebuild_opening()

    def fit_messages(self, max_bytes: int) -> FittedMessages:
        opening_group, remaining_bytes = self._opening, max_bytes - sum(self.turn_sizes)
        if (
            sum(len(self._texts[name]) for name in opening_group.names) > remaining_bytes
            or opening_group.size > remaining_bytes
        ):
            opening_group = self._truncate_opening(max_bytes) if self.is_long else opening_group
            if opening_group is self._opening or opening_group.size > remaining_bytes:
                return FittedMessages(
                    self._truncate_all(max_bytes), is_paged=True, is_growing=False
                )
        messages = [
            message for group in (opening_group, *self._turns) for message in group.messages
        ]
        is_paged = bool(
            self._pages or self._compacted_turn_count or opening_group is not self._opening
        )
        return FittedMessages(messages, is_paged, is_growing=len(self._turns) > 1)

    def _truncate_opening(self, max_bytes: int) -> _MessageGroup:
        """Truncate the opening to half of `max_bytes`, once, so the prompt prefix stays cached."""
        if max_bytes not in self._truncated_openings:
            build_messages, names = self._opening.build_messages, self._opening.names
            byte_limits = self._allocate_bytes(
                names,
                max_bytes // 2
                - measure_messages(build_messages(lambda _: " " * _TRUNCATION_MARKER_BYTES)),
            )
            self._truncated_openings[max_bytes] = _MessageGroup(
                build_messages, names, lambda name: self._render_text(name, byte_limits[name])
            )
        return self._truncated_openings[max_bytes]

    def _truncate_all(self, max_bytes: int) -> list[Message]:
        groups = (self._opening, *self._turns)

        def build_all_messages(render_text: TextRenderer) -> list[Message]:
            return [message for group in groups for message in group.build_messages(render_text)]

        remaining_bytes = get_remaining_bytes(
            max_bytes, build_all_messages(lambda _: " " * _TRUNCATION_MARKER_BYTES)
        )
        # The newest results get at least half, so that `read_more` returns full pages.
        names = [name for group in groups for name in group.names]
        older_names = [name for name in names if name not in self._newest_names]
        reserved_bytes = min(
            remaining_bytes // 2, sum(count_bytes(self._texts[name]) for name in older_names)
        )
        byte_limits = self._allocate_bytes(
            [name for name in names if name in self._newest_names], remaining_bytes - reserved_bytes
        )
        byte_limits |= self._allocate_bytes(
            older_names, remaining_bytes - sum(byte_limits.values())
        )
        return build_all_messages(lambda name: self._render_text(name, byte_limits[name]))

    def _allocate_bytes(self, names: Sequence[str], max_bytes: int) -> dict[str, int]:
        byte_limits = allocate_fair_shares(
            [count_bytes(self._texts[name]) for name in names], max_bytes
        )
        return dict(zip(names, byte_limits, strict=True))

    def _render_text(self, name: str, max_bytes: int | None = None) -> str:
        text = (
            self._texts[name]
            if max_bytes is None
            else truncate_to_bytes(self._texts[name], max_bytes)
        )
        source, start = self._pages.get(name, (name, 0))
        end, total = start + len(text), len(self._texts[source])
        if end == total:
            return text
        return f"{text}\n{render_prompt('cut', source=source, start=start, end=end, total=total)}"


def _serialize_call(call: ToolRequest) -> Message:
    """Serialize `call`. Invalid arguments become `{}`, because providers require a JSON object."""
    arguments = call.arguments if parse_json_object(call.arguments) else "{}"
    function = {"name": call.name, "arguments": arguments}
    return {"id": call.id, "type": "function", "function": function, **call.echo}
