"""Changes one value in a YAML text and preserves every other character.

Round-trip libraries normalize indentation and scalar styles, and when they delete a key they also
delete the comment that follows it. So PyYAML is used only to locate the value and to serialize its
replacement.
"""

import math
import re
from bisect import bisect_right
from contextlib import suppress
from typing import Any, NamedTuple

import yaml

from cortex_api.editor.values import (
    KeyPath,
    copy_with_value,
    format_key_path,
    get_value,
    parse_values,
    to_json_value,
)
from cortex_worker.base.errors import ConfigError, InvalidRequest
from cortex_worker.base.templates import map_strings

_ALIAS_TAG = "alias"


class YamlEntry(NamedTuple):
    """A `key: value` or `- value` entry. Positions are indexes into the text."""

    start: int
    column: int
    indicator_end: int  # Just after the colon or dash.
    node: yaml.Node


def _find_preceding_mark(node: yaml.Node, marks: list[Any]) -> Any:
    preceding_count = bisect_right(marks, node.start_mark.index, key=lambda mark: mark.index)
    return marks[preceding_count - 1] if preceding_count else node.start_mark


class PositionLoader(yaml.SafeLoader):
    def __init__(self, text: str) -> None:
        super().__init__(text)
        self.text, self.has_aliases = text, False
        self._indicators: list[Any] = []
        self._key_starts: list[Any] = []  # A key may have a `?` before it.
        self.root: Any = self.get_single_node()

    def get_token(self) -> Any:
        token = super().get_token()
        if isinstance(token, yaml.ValueToken | yaml.BlockEntryToken):
            self._indicators.append(token.end_mark)
        elif isinstance(token, yaml.KeyToken):
            self._key_starts.append(token.start_mark)
        return token

    def compose_node(self, parent: Any, index: Any) -> Any:
        """Compose an alias as a scalar that spans its own text, instead of resolving it."""
        if not self.check_event(yaml.AliasEvent):
            return super().compose_node(parent, index)
        self.has_aliases, alias = True, self.get_event()  # type: ignore[no-untyped-call]
        return yaml.ScalarNode(_ALIAS_TAG, alias.anchor, alias.start_mark, alias.end_mark)

    def get_entries(self, node: yaml.Node) -> dict[str | int, YamlEntry]:
        entries: dict[str | int, YamlEntry] = {}
        if isinstance(node, yaml.MappingNode):
            for key, value in node.value:
                start = _find_preceding_mark(key, self._key_starts)
                entries[key.value] = YamlEntry(
                    start.index, start.column, self._find_indicator(value).index, value
                )
        elif isinstance(node, yaml.SequenceNode):
            for index, item in enumerate(node.value):
                indicator_mark = item.start_mark if node.flow_style else self._find_indicator(item)
                dash_width = 0 if node.flow_style else 1
                entries[index] = YamlEntry(
                    indicator_mark.index - dash_width,
                    indicator_mark.column - dash_width,
                    indicator_mark.index,
                    item,
                )
        return entries

    def _find_indicator(self, node: yaml.Node) -> Any:
        return _find_preceding_mark(node, self._indicators)

    def find_end_index(self, node: yaml.Node) -> int:
        """Return the end index of `node`. PyYAML's `end_mark` includes trailing comments."""
        if isinstance(node, yaml.CollectionNode) and not node.flow_style:
            return self.find_end_index([*self.get_entries(node).values()][-1].node)
        return len(self.text[: node.end_mark.index].rstrip(" \r\n"))

    @property
    def indent_width(self) -> int:
        """The number of spaces per indentation level in the file."""
        for entry in self.get_entries(self.root).values():
            if isinstance(entry.node, yaml.MappingNode) and not entry.node.flow_style:
                return next(iter(self.get_entries(entry.node).values())).column - entry.column
        return 2


class _Dumper(yaml.SafeDumper):
    def increase_indent(self, flow: bool = False, indentless: bool = False) -> None:
        super().increase_indent(flow, False)

    def represent_list(self, items: Any) -> yaml.SequenceNode:
        is_flat = not any(isinstance(item, dict | list) for item in items)
        return self.represent_sequence("tag:yaml.org,2002:seq", items, flow_style=is_flat or None)

    def represent_str(self, text: str) -> yaml.ScalarNode:
        style = None
        # YAML line breaks.
        if any(character in text for character in "\x85\u2028\u2029"):
            style = '"'
        elif "\n" in text:
            style = "|" if text == text.strip() else '"'
        return self.represent_scalar("tag:yaml.org,2002:str", text, style)


_Dumper.add_representer(list, _Dumper.represent_list)
_Dumper.add_representer(str, _Dumper.represent_str)


def _dump_yaml(value: Any, **options: Any) -> str:
    options |= {"sort_keys": False, "allow_unicode": True, "width": math.inf}
    return str(yaml.dump(value, None, _Dumper, **options)).removesuffix("\n")


def dump_flow(value: Any) -> str:
    """Serialize `value` on one line, in a form that is valid inside a flow collection."""
    if not isinstance(value, dict | list):
        return _dump_yaml([value])[1:-1]
    return _dump_yaml(value, default_flow_style=True)


def dump_block(value: Any, indent: int, as_item: bool) -> list[str]:
    """Return the lines of `value` that follow the colon or dash of an unindented entry."""
    if as_item:
        # The extra item prevents the list from being written in flow style.
        return _dump_yaml([value, []])[1:].split("\n")[:-1]
    return _dump_yaml({"k": value}, indent=indent)[2:].split("\n")


def dump_quoted(text: str, quote: str) -> str:
    return _dump_yaml(text, default_style=quote)


_LINE_END = re.compile(r"\r\n|\r|\n")
_ANCHOR = re.compile(r"&[\w-]+ +")
_BLOCK_HEADER = re.compile(r"[^#\r\n]*?( +#[^\r\n]*)")


def detect_newline(text: str) -> str:
    return match[0] if (match := _LINE_END.search(text)) else "\n"


def patch_yaml(text: str, key_path: KeyPath, value: Any) -> str:
    """Return `text` with `value` at `key_path`, or without that entry if `value` is None.

    The result is parsed again to verify that it has the intended values.
    """
    values = to_json_value(parse_values(text))
    old_value = get_value(values, key_path)
    if repr(old_value) == repr(value) and value is not None:
        return text
    if (
        isinstance(old_value, dict)
        and isinstance(value, dict)
        and value
        and None not in value.values()
    ):
        # Patch each key separately, to preserve the comments between them.
        for key in value | old_value:
            text = patch_yaml(text, (*key_path, key), value.get(key))
        return text
    if value is None and get_value(values, key_path[:-1]) is None:
        return text
    expected_values = copy_with_value(values, key_path, value)
    # Fall back to flow style, because a block scalar would absorb a comment below it.
    for use_flow_style in (False, True):
        patcher = _YamlPatcher(text, use_flow_style)
        patched_text = patcher.apply_change(expected_values, key_path, is_removal=value is None)
        with suppress(ConfigError):
            actual_values = to_json_value(parse_values(patched_text))
            if _is_equivalent(actual_values, expected_values):
                return patched_text
            # An anchored value also changes at each alias, and a key may come from a merge.
            has_value = value is None or _is_equivalent(get_value(actual_values, key_path), value)
            if patcher.has_aliases and has_value and patched_text != text:
                return patched_text
    raise InvalidRequest(
        f"`{format_key_path(key_path)}` cannot be changed here without changing something else, "
        "as when it "
        "comes from a YAML anchor. Change it in the file itself."
    )


def _is_equivalent(left: Any, right: Any) -> bool:
    """Compare two values, ignoring trailing whitespace in strings.

    A block scalar at the end of the file gains a newline when an entry is added after it.
    """
    return bool(map_strings(left, str.rstrip) == map_strings(right, str.rstrip))


class _YamlPatcher(PositionLoader):
    def __init__(self, text: str, use_flow_style: bool) -> None:
        super().__init__(text)
        self._newline, self._use_flow_style = detect_newline(text), use_flow_style

    def apply_change(self, expected_values: Any, key_path: KeyPath, is_removal: bool) -> str:
        node, parent_entry = self.root, None
        for depth, segment in enumerate(key_path, start=1):
            entry, value = (
                self.get_entries(node).get(segment),
                get_value(expected_values, key_path[:depth]),
            )
            if entry is None:
                if isinstance(segment, int):
                    value = get_value(expected_values, (*key_path[: depth - 1], len(node.value)))
                return self.text if is_removal else self._add_entry(node, segment, value)
            if depth == len(key_path):
                if is_removal:
                    return self._remove_entry(node, entry, parent_entry)
                return self._set_entry(node, entry, value)
            node_class = yaml.SequenceNode if isinstance(key_path[depth], int) else yaml.MappingNode
            if not (isinstance(entry.node, node_class) and entry.node.value):
                return self._set_entry(node, entry, value)
            node, parent_entry = entry.node, entry
        return self.text

    def _replace_range(self, start: int, end: int, new_text: str) -> str:
        return self.text[:start] + new_text + self.text[end:]

    def _find_line_end(self, index: int) -> int:
        return match.start() if (match := _LINE_END.search(self.text, index)) else len(self.text)

    def _render_value(self, parent: Any, value: Any, column: int, comment: str = "") -> str:
        is_item = isinstance(parent, yaml.SequenceNode)
        first, *rest = (
            [f" {dump_flow(value)}"]
            if self._use_flow_style
            else dump_block(value, self.indent_width, is_item)
        )
        return self._newline.join([first + comment, *(row and " " * column + row for row in rest)])

    def _set_entry(self, parent: Any, entry: YamlEntry, value: Any) -> str:
        node, end = entry.node, self.find_end_index(entry.node)
        start, style = node.start_mark.index, getattr(node, "style", None)
        if anchor_match := _ANCHOR.match(self.text, start, end):
            start = anchor_match.end()
        if style in ("'", '"') and isinstance(value, str) and "\n" not in value:
            return self._replace_range(start, end, dump_quoted(value, style))
        if parent.flow_style:
            return self._replace_range(start, end, " " * (start == end) + dump_flow(value))
        lines = self._render_value(parent, value, entry.column)
        is_one_line = not _LINE_END.search(self.text[entry.indicator_end : end] + lines)
        if is_one_line:
            return self._replace_range(start, end, lines[start < end :])
        header = (
            _BLOCK_HEADER.match(self.text, entry.indicator_end) if style in ("|", ">") else None
        )
        comment = header[1] if header else self.text[end : self._find_line_end(end)]
        anchor = self.text[node.start_mark.index : start].strip()
        lines = self._render_value(parent, value, entry.column, comment)
        return self._replace_range(
            entry.indicator_end, self._find_line_end(end), f" {anchor}".rstrip() + lines
        )

    def _add_entry(self, parent: Any, segment: str | int, value: Any) -> str:
        entries = [*self.get_entries(parent).values()]
        end, is_item = self.find_end_index(entries[-1].node), isinstance(segment, int)
        if parent.flow_style:
            new_text = dump_flow(value) if is_item else dump_flow({segment: value})[1:-1]
            return self._replace_range(end, end, f", {new_text}")
        end, column = self._find_line_end(end), entries[0].column
        separator = self._newline * (1 + (parent is self.root and self._newline * 2 in self.text))
        prefix = "-" if is_item else f"{dump_flow(segment)}:"
        return self._replace_range(
            end, end, separator + " " * column + prefix + self._render_value(parent, value, column)
        )

    def _remove_entry(self, parent: Any, entry: YamlEntry, parent_entry: YamlEntry | None) -> str:
        before, after = self.text[: entry.start], self.text[self.find_end_index(entry.node) :]
        if parent.flow_style:
            if comma := re.match(r"\s*,[ \t]*", after):
                return before + after[comma.end() :]
            return re.sub(r",\s*\Z", "", before) + after
        after = self.text[self._find_line_end(self.find_end_index(entry.node)) :]
        empty_collection = (
            "" if len(parent.value) > 1 else "[]" if parent.id == "sequence" else "{}"
        )
        # The entry follows a dash.
        if not before.rstrip(" \ufeff").endswith(("\r", "\n")) and parent_entry:
            return before + (empty_collection + after if empty_collection else after.lstrip())
        before = before.rstrip(" ")
        if empty_collection and parent_entry:
            index = parent_entry.indicator_end
            before = f"{before[:index]} {empty_collection}{before[index:]}"
        rest = _LINE_END.sub("", after, count=1)
        if before.endswith(self._newline * 2) and (not rest or rest.startswith(self._newline)):
            # The blank line that separated the entry.
            before = before.removesuffix(self._newline)
        return before + rest if after else before.rstrip("\r\n")
