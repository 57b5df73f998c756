"""Parses user-written YAML and Markdown front matter. Every error starts with FILE:LINE."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel, ValidationError

from cortex_worker.base.errors import ConfigError
from cortex_worker.base.text import replace_lone_surrogates

MAX_BYTES = 2_000_000
MAX_VALUES = 200_000  # Aliases can expand a small file exponentially.
_TOO_MANY_VALUES_MESSAGE = f"the file is over the limit of {MAX_VALUES:,} values"
_DEFAULT_VALUE_PATTERN = r"(?:(?!\$\{)[^}])*+"
VARIABLE_REFERENCE = re.compile(rf"\$(\$)?\{{([A-Za-z_]\w*)(?::-({_DEFAULT_VALUE_PATTERN}))?\}}")
_NESTED_REFERENCE = re.compile(rf"(?<!\$)\$\{{\w+:-{_DEFAULT_VALUE_PATTERN}\$\{{")
_HINTS_BY_PROBLEM = {
    "mapping values are not allowed here": ". Check the indentation, and quote text that has `: `"
}


class _Loader(yaml.SafeLoader):
    """Loads dates, `no` and `on` as strings, as YAML 1.2 does.

    A boolean field still accepts `no` and `on`.
    """

    _value_count = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self._value_count += index is not None  # `index` is None for a mapping key.
        if self._value_count > MAX_VALUES:
            raise yaml.MarkedYAMLError(problem=_TOO_MANY_VALUES_MESSAGE)
        return super().compose_node(parent, index)

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep)
        except AttributeError, IndexError, OverflowError, ValueError:
            type_name = node.tag.rpartition(":")[2]
            raise _build_yaml_error(
                node, f"the value is not a valid {type_name}; put text in quotes"
            ) from None


def _construct_number(loader: Any, node: Any) -> Any:
    """Construct a number whose `str` is its source text, so string fields keep `1.10` and `007`."""
    number = yaml.SafeLoader.yaml_constructors[node.tag](loader, node)
    return type("Number", (type(number),), {"__str__": lambda _: node.value})(number)


_Loader.add_constructor("tag:yaml.org,2002:int", _construct_number)
_Loader.add_constructor("tag:yaml.org,2002:float", _construct_number)
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)
_Loader.add_constructor(
    "tag:yaml.org,2002:bool",
    lambda _, node: {"true": True, "false": False}.get(node.value.lower(), node.value),
)


def parse_yaml(
    content: bytes | str, path: Path, variables: Mapping[str, str] | None
) -> tuple[yaml.Node, dict[str, Any]]:
    """Return the root node and its data. If `variables` is None, references are not expanded."""
    try:
        root = yaml.compose(content, _Loader)
        if not isinstance(root, yaml.MappingNode):
            raise ConfigError(f"{path}:1: expected keys, each as `key: value`")
        for node in list(_iter_nodes(root)):
            _preprocess_node(node, variables)
        return root, _Loader("").construct_document(root)
    except yaml.MarkedYAMLError as error:
        line_number = error.problem_mark.line + 1 if error.problem_mark else 1
        hint = _describe_invalid_whitespace(content) or _HINTS_BY_PROBLEM.get(
            str(error.problem), ""
        )
        raise ConfigError(f"{path}:{line_number}: {error.problem}{hint}") from None
    except RecursionError:
        raise ConfigError(f"{path}:1: the YAML is nested too deeply") from None
    # Such as "\U99999999".
    except (yaml.YAMLError, OverflowError, ValueError) as error:
        raise ConfigError(f"{path}:1: {error}") from None


def _describe_invalid_whitespace(content: bytes | str) -> str:
    """Describe a tab or no-break space that breaks YAML, or return "" if there is none.

    Both look like a space in an editor, and are common in pasted text.
    """
    text = content if isinstance(content, str) else content.decode(errors="replace")
    if not (match := re.search(r"(?:^[ -]*|:)([\t\xa0])", text, re.MULTILINE)):
        return ""
    line_number = text.count("\n", 0, match.end()) + 1
    character_name = "tab" if match[1] == "\t" else "no-break space"
    return f". Line {line_number} has a {character_name} where YAML needs a plain space"


def read_file(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        hint = "Pass --config, or create a config with `cortex init`."
        raise ConfigError(f"{path}:1: {error.strerror}. {hint}") from None
    if len(content) > MAX_BYTES:
        raise ConfigError(f"{path}:1: the file is over the limit of {MAX_BYTES:,} bytes")
    return content


def _build_yaml_error(node: yaml.Node, problem: str) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)


def _iter_nodes(root: yaml.Node) -> Iterator[yaml.Node]:
    """Yield each value node once, regardless of how many aliases refer to it."""
    stack, visited_nodes = [root], set()
    for _ in range(MAX_VALUES):
        if not stack:
            return
        node = stack.pop()
        if isinstance(node, yaml.MappingNode):
            stack += (value for _, value in reversed(node.value))
        elif isinstance(node, yaml.SequenceNode):
            stack += reversed(node.value)
        if node not in visited_nodes:
            visited_nodes.add(node)
            yield node
    raise _build_yaml_error(root, _TOO_MANY_VALUES_MESSAGE)


def expand_variables(text: str, variables: Mapping[str, str]) -> str:
    """Expand `${VAR}` references. Raise KeyError for an unset variable that has no default."""

    def resolve_reference(match: re.Match[str]) -> str:
        escape_prefix, name, default = match.groups()
        if escape_prefix:
            return match[0][1:]
        return variables[name] if default is None else variables.get(name) or default

    return VARIABLE_REFERENCE.sub(resolve_reference, text)


def _preprocess_node(node: yaml.Node, variables: Mapping[str, str] | None) -> None:
    """Expand the variables in a scalar node, and reject duplicate keys in a mapping node.

    Expansion follows parsing, so that a variable's value is never interpreted as YAML.
    """
    if isinstance(node, yaml.ScalarNode):
        # JSON escapes an emoji as a surrogate pair.
        node.value = replace_lone_surrogates(node.value)
    if isinstance(node, yaml.ScalarNode) and variables is not None:
        if _NESTED_REFERENCE.search(node.value):
            raise _build_yaml_error(node, "a variable's default cannot contain another `${`")
        try:
            node.value = expand_variables(node.value, variables)
        except KeyError as error:
            raise _build_yaml_error(node, f"the variable {error.args[0]} is not set") from None
    elif isinstance(node, yaml.MappingNode):
        seen_keys = set()
        for key, _ in node.value:
            if str(key.value) in seen_keys:
                raise _build_yaml_error(key, f"duplicate key '{key.value}'")
            seen_keys.add(str(key.value))


def build_config_error(error: ValidationError, root: yaml.Node | None, path: Path) -> ConfigError:
    return ConfigError(
        "\n".join(
            format_key_error(root, path, *key_error) for key_error in iter_validation_errors(error)
        )
    )


def format_key_error(
    root: yaml.Node | None, path: Path, key_path: Sequence[str | int], message: str
) -> str:
    key = f"{'.'.join(map(str, key_path))}: " if key_path else ""
    return f"{path}:{_find_line_number(root, key_path) if root and key_path else 1}: {key}{message}"


def iter_validation_errors(error: ValidationError) -> Iterator[tuple[tuple[str | int, ...], str]]:
    """Yield the key path and the message of each validation error."""
    details = error.errors()
    # Pydantic also reports a list as too short when its items are invalid.
    for detail in [
        candidate for candidate in details if candidate["type"] != "too_short"
    ] or details:
        key_path = (*detail["loc"], *detail.get("ctx", {}).get("where", ()))
        yield key_path, "this key is required" if detail["type"] == "missing" else detail["msg"]


def _find_line_number(node: yaml.Node, key_path: Sequence[str | int]) -> int:
    """Return the line number of `key_path`, or of its nearest ancestor that is in the file."""
    line_number = node.start_mark.line
    for part in key_path:
        if isinstance(node, yaml.MappingNode):
            children = {key.value: (key, value) for key, value in node.value}
        elif isinstance(node, yaml.SequenceNode):
            children = {str(index): (item, item) for index, item in enumerate(node.value)}
        else:
            break
        if str(part) not in children:
            break
        key_node, node = children[str(part)]
        line_number = key_node.start_mark.line
    return int(line_number) + 1


_OPENING_DELIMITER = re.compile(r"\s*---[^\S\n]*$", re.MULTILINE)
_CLOSING_DELIMITER = re.compile(r"^(---|\.\.\.)[^\S\n]*$", re.MULTILINE)


def read_markdown_model[Model: BaseModel](path: Path, model: type[Model]) -> tuple[Model, str]:
    """Return the front matter, validated as `model`, and the body."""
    root, data, body = split_front_matter(path, None)
    try:
        return model.model_validate(data), body
    except ValidationError as error:
        raise build_config_error(error, root, path) from None


def split_front_matter(
    path: Path, variables: Mapping[str, str] | None
) -> tuple[yaml.Node, dict[str, Any], str]:
    """Return the front matter's node and data, and the body. The body is not expanded."""
    text = _read_text(path)
    if not (opening := _OPENING_DELIMITER.match(text)):
        raise ConfigError(
            f"{path}:1: the file must start with a line of `---`, then its keys, such as "
            "`description: What it is for.`, and a second line of `---`"
        )
    if not (closing := _CLOSING_DELIMITER.search(text, opening.end())):
        raise ConfigError(f"{path}:1: a second line of `---` must follow the keys")
    leading_newlines = "\n" * opening[0].count("\n")
    root, data = parse_yaml(
        leading_newlines + text[opening.end() : closing.start()], path, variables
    )
    return root, data, text[closing.end() :].lstrip("\n").rstrip()


def _read_text(path: Path) -> str:
    content = read_file(path)
    try:
        text = content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        line_number = content.count(b"\n", 0, error.start) + 1
        raise ConfigError(
            f"{path}:{line_number}: the text is not valid Unicode. Save the file as UTF-8"
        ) from None
    return re.sub(r"\r\n?", "\n", text)
