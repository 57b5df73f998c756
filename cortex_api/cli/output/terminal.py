"""Sanitizes user and model text, so that it cannot inject terminal control sequences."""

import re

from pydantic import BaseModel

# Includes the two bidirectional overrides, which can make text display as different text.
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202d\u202e]")


def sanitize_text(text: str) -> str:
    return _CONTROL_CHARACTERS.sub("\ufffd", text.replace("\r\n", "\n"))


def format_json(value: BaseModel) -> str:
    return escape_json_controls(value.model_dump_json(indent=2))


def escape_json_controls(json_text: str) -> str:
    """Escape the control characters that JSON permits unescaped, without changing any value."""
    return _CONTROL_CHARACTERS.sub(lambda match: f"\\u{ord(match[0]):04x}", json_text)


def truncate_line(text: str, width: int) -> str:
    line = sanitize_text(" ".join(text[: width * 4].split()))
    return line if len(line) <= width else f"{line[: width - 1]}…"
