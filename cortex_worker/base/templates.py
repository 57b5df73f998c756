"""`{name}` placeholders in requests, and Jinja templates in a tool's `arguments`.

A substituted value is never evaluated again.
"""

import json
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from functools import cache
from typing import Any, cast

from jinja2 import StrictUndefined
from jinja2.sandbox import ImmutableSandboxedEnvironment
from pydantic import JsonValue

from cortex_worker.base.errors import CortexError, InvalidRequest
from cortex_worker.base.text import parse_json, suggest_name

# Braces around a quote or a colon, as in JSON, are literal text. `{{x}}` escapes `{x}`.
_NAME = r"[ ]*[^{}\"':\s][^{}\"':\n]{0,200}"
_PLACEHOLDER = re.compile(rf"\{{(\{{(?>{_NAME})\}})\}}|\{{((?>{_NAME}))\}}")
_INVISIBLE_CHARACTER = re.compile(r"[\xad\u200b\u200e\u200f\u2060\ufeff]")


def normalize_name(name: str) -> str:
    """Normalize the case, whitespace and Unicode form of `name`, for comparison."""
    if not name.isascii():
        name = unicodedata.normalize("NFKC", _INVISIBLE_CHARACTER.sub("", name))
    return " ".join(name.replace("_", " ").casefold().split()).replace(" ", "_")


def count_placeholders(template: str) -> Counter[str]:
    return Counter(normalize_name(name) for _, name in _PLACEHOLDER.findall(template) if name)


def list_placeholders(template: str) -> list[str]:
    return list(count_placeholders(template))


def require_known_placeholders(names: Collection[str], known_names: Collection[str]) -> None:
    for name in names:
        if name not in known_names:
            raise InvalidRequest(
                f"there is no value for {{{name}}}; {suggest_name(name, known_names)}"
            )


def fill_placeholders(template: str, values: Mapping[str, str]) -> str:
    """Substitute `values`, keyed by normalized name. A placeholder with no value is unchanged."""
    return _PLACEHOLDER.sub(
        lambda match: match[1] or values.get(normalize_name(match[2]), match[0]), template
    )


_SINGLE_EXPRESSION = re.compile(r"\{\{((?:(?!\}\}).)+)\}\}", re.DOTALL)


class _Environment(ImmutableSandboxedEnvironment):
    def getattr(self, obj: Any, attribute: str) -> Any:
        """Prefer items to attributes, so that `deps.items` is the task `items`, not the method."""
        return self.getitem(obj, attribute)


_JINJA = _Environment(undefined=StrictUndefined, keep_trailing_newline=True)
_JINJA.filters["fromjson"] = parse_json


@cache
def _compile_template(source: str) -> Callable[[Mapping[str, object]], Any]:
    """Compile `source`. A single `{{ expression }}` evaluates to its value, of any type."""
    if match := _SINGLE_EXPRESSION.fullmatch(source):
        return _JINJA.compile_expression(match[1], undefined_to_none=False)
    return _JINJA.from_string(source).render


def map_strings(value: JsonValue, transform: Callable[[str], Any]) -> Any:
    if isinstance(value, dict):
        return {key: map_strings(item, transform) for key, item in value.items()}
    if isinstance(value, list):
        return [map_strings(item, transform) for item in value]
    return transform(value) if isinstance(value, str) else value


def check_templates(arguments: dict[str, JsonValue]) -> None:
    map_strings(arguments, _compile_template)


def render_templates(
    arguments: dict[str, JsonValue], values: Mapping[str, object]
) -> dict[str, JsonValue]:
    try:
        rendered = map_strings(arguments, lambda source: _compile_template(source)(values))
        return cast(
            "dict[str, JsonValue]", parse_json(json.dumps(rendered, default=_convert_to_list))
        )
    except Exception as error:  # An expression can raise any exception.
        raise CortexError(f"Cannot fill in `arguments`: {error}", code="bad_arguments") from error


def _convert_to_list(iterable: Any) -> list[Any]:
    """Consume the result of a filter such as `map`. An undefined name raises an error with it."""
    return [*iterable]
