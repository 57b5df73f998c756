"""The JSON views that the editor page receives. None contains the value of a variable."""

import difflib
import json
from typing import Any

from cortex_api.editor.draft import Draft
from cortex_api.editor.key_isolation import needs_new_variable
from cortex_api.editor.secret_detection import mask_line
from cortex_api.editor.secret_extraction import redact_secrets
from cortex_api.editor.values import iter_leaves, to_json_value
from cortex_api.editor.variables import (
    ENV_FILE,
    find_used_variables,
    get_key_variables,
    is_env_file_unignored,
)
from cortex_worker.config.capabilities import BUILTIN_CAPABILITIES
from cortex_worker.config.schema import CortexConfig
from cortex_worker.llm.catalogue import list_chat_models

_CONTEXT_LINES = 3


def build_form_view() -> dict[str, Any]:
    """Return the config's JSON Schema, with suggestions for its free-text fields."""
    return {
        "schema": CortexConfig.model_json_schema(),
        "models": list_chat_models(),
        "hints": ["auto", "llm_synthesis", *BUILTIN_CAPABILITIES, "external"],
    }


def build_state_view(draft: Draft) -> dict[str, Any]:
    values, locks, redact = draft.values, draft.locks, draft.redact
    return {
        "version": draft.version,
        "path": str(draft.path),
        "exists": bool(draft.saved_text),
        "changed": draft.is_changed,
        "notice": draft.notice,
        "values": to_json_value(values),
        # The source text of values such as the model name 3.10, which as a number displays as 3.1.
        "spellings": [
            (key_path, str(leaf))
            for key_path, leaf in iter_leaves(values)
            if type(leaf) not in (str, bool, type(None))
            and str(leaf) != json.dumps(to_json_value(leaf))
        ],
        "faults": [
            issue._replace(message=redact(issue.message))._asdict() for issue in draft.issues
        ],
        "locks": [*locks.keys.items()],
        "keys": [*get_key_variables(values).items()],
        "needs_new_variable": [
            (key_path, needs_new_variable(values, key_path))
            for key_path in get_key_variables(values)
        ],
        "variables": {
            name: {"source": draft.variables.get_source(name), "lock": locks.variables.get(name)}
            for name in find_used_variables(values)
        },
    }


def build_review_view(draft: Draft) -> dict[str, Any]:
    names = draft.new_variables
    return {
        "version": draft.version,
        "hunks": _build_diff_hunks(draft),
        "env_file": str(ENV_FILE.resolve()),
        "variables": [
            {"name": name, "replaces": name in draft.variables.current} for name in names
        ],
        "unignored": bool(names) and is_env_file_unignored(),
    }


def _build_diff_hunks(draft: Draft) -> list[list[tuple[str, int, str]]]:
    """Return the diff hunks from the saved file to the draft, as (sign, line number, text)."""
    old_lines = _split_lines(draft.saved_text and redact_secrets(draft.saved_text, draft.variables))
    new_lines = _split_lines(draft.text)
    redact, hunks = draft.redact, []
    for group in difflib.SequenceMatcher(None, old_lines, new_lines).get_grouped_opcodes(
        _CONTEXT_LINES
    ):
        hunk = []
        for tag, old_start, old_end, new_start, new_end in group:
            if tag != "equal":
                hunk += [("-", index, old_lines[index]) for index in range(old_start, old_end)]
            sign = " " if tag == "equal" else "+"
            hunk += [(sign, index, new_lines[index]) for index in range(new_start, new_end)]
        hunks.append([(sign, index + 1, mask_line(redact(line))) for sign, index, line in hunk])
    return hunks


def _split_lines(text: str) -> list[str]:
    return text.removeprefix("\ufeff").splitlines()
