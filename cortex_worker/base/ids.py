"""Ids that sort by creation time."""

import secrets
import time

_CHILD_SUFFIX_CHARS = 16


def generate_id() -> str:
    return f"{time.time_ns():016x}{secrets.token_hex(8)}"


def get_min_id_at(timestamp: float) -> str:
    """Return a lower bound for the ids generated at or after `timestamp`."""
    return f"{max(int(timestamp * 1e9), 0):016x}"


def build_child_id(parent_id: str, suffix: str) -> str:
    """Return a child session's id, which has each ancestor's id as a prefix and sorts after it."""
    return parent_id + suffix[:_CHILD_SUFFIX_CHARS]


def list_lineage_ids(session_id: str) -> list[str]:
    """Return the ids of the session's ancestors, root first, followed by `session_id`."""
    return [session_id[:end] for end in range(32, len(session_id), _CHILD_SUFFIX_CHARS)] + [
        session_id
    ]


def build_item_id(batch_id: str, item_index: int) -> str:
    """Return the id of a batch item's session. These ids sort by `item_index`."""
    return f"{batch_id[:26]}{item_index:06x}"
