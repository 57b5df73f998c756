"""Detects secrets in a config by their key path, name or format."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from cortex_api.editor.values import KeyPath, get_value, is_env_var_field, iter_leaves
from cortex_worker.config.redaction import REDACTED_PLACEHOLDER
from cortex_worker.config.yaml_file import VARIABLE_REFERENCE

Span = tuple[int, int]

_MIN_KNOWN_SECRET_CHARS = 16
_CERTAIN_NAMES = r"api[-_]?key|token|secret|passw(?:or)?d|credentials?|authorization"
_LIKELY_NAMES = (
    rf"{_CERTAIN_NAMES}|key|cookie|passphrase|[-_]pwd|(?<![a-z])(?:auth|pass|pat|sig|signature)"
)
# As in SECRET_KEY_BASE or TOKEN_2, but not in KEY_FILE.
_QUALIFIERS = r"(?:[-_]?v?\d+|[-_](?:base|b64|hex|value|prod|production|staging|dev|test|live))*"
_SECRET_NAME = rf"(?:{_LIKELY_NAMES}){_QUALIFIERS}"
_SCHEME = r"(?:(?:bearer|basic|token) +)?"
# In each pattern, group 1 is the secret.
_WHOLE_VALUE = re.compile(rf"\A\s*{_SCHEME}(\S(?:.*\S)?)\s*\Z", re.IGNORECASE | re.DOTALL)
_TOKEN_FORMAT = re.compile(
    r"(?<![\w-])((?=[\w-]*\d)(?:sk[-_]|xai-|gsk_|hf_|gh[pousr]_|github_pat_|glpat-|xox[a-z]-|whsec_"
    r"|AIza|AKIA)[\w-]{16,}|eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]+)"
)
_URL_SECRETS = (
    re.compile(r"://[^\s/:@]*:([^\s/]+)@"),
    re.compile(r"://([\w-]{20,})@"),
    re.compile(rf"[?&][\w-]*?(?:{_LIKELY_NAMES})=([^&#\s]+)", re.IGNORECASE),
)
_RANDOM = r"(?=[\w=-]*\d)(?=[\w=-]*[A-Za-z])(?=[\w=-]*[A-Za-z0-9]{20})[\w=-]+"
_URL_PATH_SECRET = re.compile(rf"(?<!/)/({_RANDOM})(?=[/?]|\Z)")
_SECRET_AS_VARIABLE_NAME = re.compile(rf"\A\s*((?![A-Z0-9_]+\Z){_RANDOM})\s*\Z")
_SECRET_ASSIGNMENT = re.compile(
    rf"""(?:{_LIKELY_NAMES})["']?(?:=|: *)["']?{_SCHEME}([^\s"',]+)""", re.IGNORECASE
)
_RANDOM_VALUE = re.compile(rf"\A({_RANDOM})\Z")
_RANDOM_ASSIGNMENT = re.compile(rf"""(?<!\S)[A-Za-z_]\w*=["']?({_RANDOM})["']?(?!\S)""")
# One argument of a command. Its value may contain spaces, commas and quotes.
_ARGUMENT_ASSIGNMENT = re.compile(
    rf"\A[\w.=-]*?{_SECRET_NAME}={_SCHEME}(.+)\Z", re.IGNORECASE | re.DOTALL
)
# `NAME=VALUE` or `--option VALUE` in a command line. The secret includes its quotes, if any.
_SHELL_VALUE = re.compile(
    rf"(?<!\S)(?:[\w.=-]*?{_SECRET_NAME}=|-[\w-]*?{_SECRET_NAME}\s+)"
    r'(?!"?\$[A-Za-z_(])'  # The shell expands this, so it is not a literal secret.
    r"""((?:"(?:\\.|[^"\\])*"|'[^']*'|\\.|[^\s"'\\;&|])+)""",
    re.IGNORECASE,
)
_SHELL_OPTION = re.compile(r"-[a-z]*c|/c|-Command|-S")  # The next argument is a command line.
# A template, a boolean, the next option, or the path of a secret file.
_NON_SECRET_VALUE = re.compile(
    r"\{\{|\A(?i:true|false|yes|no|on|off|none|[01]|--[a-z-]+|[.~]+/\S+|/\S+\.[a-z]{3,4})\Z"
)
_REFERENCE_WITH_DEFAULT = re.compile(r"\$\{\w+:-[^}]+\}")


def find_secret_span(
    values: Any, key_path: KeyPath, text: str, known_secrets: Iterable[str]
) -> Span | None:
    """Return the span of the first secret in `text`, or None.

    A variable reference matches only if it has a default, as in `${TOKEN:-abc}`.
    """
    # Mask references, because their colon would match as the separator before a password.
    masked_text = VARIABLE_REFERENCE.sub(lambda reference: "$" * len(reference[0]), text)
    references = [reference.span() for reference in VARIABLE_REFERENCE.finditer(text)]
    known_patterns = (
        re.compile(f"({re.escape(secret)})") for secret in known_secrets if secret in text
    )
    for pattern in (*_select_patterns(values, key_path), *known_patterns):
        for match in pattern.finditer(masked_text):
            start, end = match.span(1)
            is_literal = not any(
                reference_start < end and start < reference_end
                for reference_start, reference_end in references
            )
            is_default = _REFERENCE_WITH_DEFAULT.fullmatch(text, start, end)
            if is_default or (is_literal and not _NON_SECRET_VALUE.search(match[1])):
                return start, end
    defaults = (
        match.span()
        for match in _REFERENCE_WITH_DEFAULT.finditer(text)
        if _has_secret_default(match[0])
    )
    return next(defaults, None)


def find_known_secrets(variables: Mapping[str, str]) -> dict[str, str]:
    """Map each value in `variables` that is evidently a secret to its variable's name."""
    return {
        value: name
        for name, value in variables.items()
        if len(value) >= _MIN_KNOWN_SECRET_CHARS and _has_suffix(_LIKELY_NAMES, name)
    }


def has_secret_in_key(value: Any) -> bool:
    """Return whether a mapping key in `value` contains a secret.

    This happens when a whole header is pasted as its name. A key cannot be a variable reference.
    """
    names = {str(segment) for key_path, _ in iter_leaves(value) for segment in key_path}
    return any(_TOKEN_FORMAT.search(name) or _SECRET_ASSIGNMENT.search(name) for name in names)


def _has_suffix(suffix_pattern: str, name: str) -> bool:
    return bool(re.search(rf"(?:{suffix_pattern})\Z", name, re.IGNORECASE))


def _has_secret_default(reference: str) -> bool:
    return any(
        pattern.search(reference.partition(":-")[2]) for pattern in (_TOKEN_FORMAT, *_URL_SECRETS)
    )


def _select_patterns(values: Any, key_path: KeyPath) -> Iterator[re.Pattern[str]]:
    *parent_path, last_segment = key_path
    option = ""
    # A list item is named by the preceding option, such as `--token`.
    if isinstance(last_segment, int):
        option = str(get_value(values, (*parent_path, last_segment - 1)))
        name = option if option.startswith("-") and "=" not in option else ""
    else:
        name = last_segment
    is_argument = parent_path[-1:] == ["args"]
    is_command = len(key_path) == 3 and key_path[0] == "tool_servers" and last_segment == "command"
    is_server_setting = bool({"headers", "env", "args"} & set(parent_path[-1:]))
    if _has_suffix(_SECRET_NAME if is_server_setting else _CERTAIN_NAMES, name):
        yield _WHOLE_VALUE
    if is_command or (is_argument and _SHELL_OPTION.fullmatch(option)):
        yield _SHELL_VALUE
    elif is_argument:
        yield _ARGUMENT_ASSIGNMENT
    yield from (_TOKEN_FORMAT, *_URL_SECRETS)
    if is_server_setting or is_command:
        yield from (_SECRET_ASSIGNMENT, _RANDOM_ASSIGNMENT)
    if parent_path[-1:] == ["env"]:
        yield _RANDOM_VALUE
    if name.endswith("url"):
        yield _URL_PATH_SECRET
    if is_env_var_field(key_path):
        yield _SECRET_AS_VARIABLE_NAME


def mask_line(line: str) -> str:
    """Mask secrets in a config line whose values contain none.

    Its comment may still contain one, such as an old key.
    """
    code, separator, comment = line.partition("#")
    for pattern in (_SECRET_ASSIGNMENT, *_URL_SECRETS):
        comment = pattern.sub(_mask_match, comment)
    return _TOKEN_FORMAT.sub(REDACTED_PLACEHOLDER, code + separator + comment)


def _mask_match(match: re.Match[str]) -> str:
    return (
        match[0] if match[1].startswith("$") else match[0].replace(match[1], REDACTED_PLACEHOLDER)
    )
