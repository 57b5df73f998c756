"""Validation, size limits, truncation and JSON parsing for untrusted text."""

import json
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from difflib import get_close_matches
from typing import Annotated

from pydantic import JsonValue, StringConstraints, TypeAdapter
from pydantic_core import from_json

MAX_REQUEST_CHARS = 1_000_000
MAX_OUTPUT_CHARS = 64_000_000

# Stored in plain columns and sent in headers, so it has no control characters.
Label = Annotated[
    str, StringConstraints(min_length=1, max_length=200, pattern=r"^[^\x00-\x1f\x7f-\x9f]+$")
]
LABEL: TypeAdapter[str] = TypeAdapter(Label)
Name = Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9_][A-Za-z0-9_.-]{0,63}$")]


def replace_lone_surrogates(text: str) -> str:
    """Replace each lone surrogate, which cannot be encoded, with U+FFFD."""
    if text.isascii():
        return text
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


_JSON = json.JSONEncoder(ensure_ascii=False)


def to_json(value: object) -> str:
    return _JSON.encode(value)


def count_bytes(text: str) -> int:
    """Return the UTF-8 length of `text`. Bytes approximate tokens across writing systems."""
    return len(text) if text.isascii() else len(text.encode())


def truncate_to_bytes(text: str, max_bytes: int) -> str:
    """Return the longest prefix of `text` that fits in `max_bytes`."""
    return text[:max_bytes].encode()[:max_bytes].decode(errors="ignore")


def truncate_with_marker(text: str, max_bytes: int) -> str:
    """Truncate `text` to `max_bytes`, and append " [cut]" if anything was removed."""
    return (
        text
        if len(prefix := truncate_to_bytes(text, max_bytes)) == len(text)
        else f"{prefix} [cut]"
    )


def split_into_pages(text: str, max_bytes: int) -> Iterator[str]:
    """Split `text` into pages of at most `max_bytes`, which must fit any one character."""
    offset = 0
    while offset < len(text):
        page = truncate_to_bytes(text[offset : offset + max_bytes], max_bytes)
        yield page
        offset += len(page)


def allocate_fair_shares(sizes: Sequence[int], capacity: int) -> list[int]:
    """Divide `capacity` max-min fairly: small `sizes` are met, and large ones get equal shares."""
    shares = [0] * len(sizes)
    for allocated_count, index in enumerate(sorted(range(len(sizes)), key=sizes.__getitem__)):
        shares[index] = min(sizes[index], max(capacity, 0) // (len(sizes) - allocated_count))
        capacity -= shares[index]
    return shares


def _parse_finite_float(number: str) -> float:
    if not math.isfinite(value := float(number)):
        raise ValueError(f"{number[:20]} is not a finite number")
    return value


class _TextWithoutLineCount(str):
    """Disables the line counting in each JSONDecodeError, which would take quadratic time."""

    def count(self, *_: object) -> int:
        return 0

    rfind = count


_decode_json: Callable[[str, int], tuple[JsonValue, int]]
_decode_json = json.JSONDecoder(
    parse_float=_parse_finite_float, parse_constant=_parse_finite_float, strict=False
).raw_decode


def extract_json_objects(text: str) -> Iterator[JsonValue]:
    """Yield each outermost JSON object in `text`, whether bare, in a code fence or in prose."""
    text, offset = _TextWithoutLineCount(text), text.find("{")
    while offset != -1:
        try:
            value, end = _decode_json(text, offset)
        except json.JSONDecodeError as error:
            end = max(error.pos, offset + 1)
        except ValueError, RecursionError:
            return
        else:
            yield value
        offset = text.find("{", end)


def parse_json(text: str) -> JsonValue:
    """Parse `text`. Raise ValueError unless it is JSON that can be stored and read back."""
    from_json(text)  # Rejects deep nesting and lone surrogates.
    value: JsonValue = json.loads(
        text, parse_float=_parse_finite_float, parse_constant=_parse_finite_float
    )
    return value


def parse_json_object(text: str) -> dict[str, JsonValue] | None:
    """Parse `text`, or return None unless it is exactly one JSON object."""
    try:
        value = from_json(text, allow_inf_nan=False)
    except ValueError:
        return None
    return value if isinstance(value, dict) else None


def suggest_name(name: str, known_names: Collection[str]) -> str:
    """Return an error hint with the closest match for `name`, or else all `known_names`."""
    if matches := get_close_matches(name.lower(), known_names, n=1):
        return f"did you mean '{matches[0]}'?"
    return f"valid names: {', '.join(known_names)}" if known_names else "none is configured"
