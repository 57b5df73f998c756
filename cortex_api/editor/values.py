"""Reads and updates the unexpanded values of cortex.yaml by key path."""

import math
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any

from cortex_worker.config.yaml_file import parse_yaml

KeyPath = tuple[str | int, ...]


@lru_cache(maxsize=8)
def parse_values(text: str) -> dict[str, Any]:
    """Parse `text`. The result is cached and shared, so callers must not mutate it."""
    return parse_yaml(text, Path("cortex.yaml"), None)[1]


def format_key_path(key_path: KeyPath) -> str:
    return ".".join(map(str, key_path))


def is_env_var_field(key_path: KeyPath) -> bool:
    return bool(key_path) and str(key_path[-1]).endswith("_env_var")


def get_children(value: Any) -> dict[str | int, Any]:
    if isinstance(value, dict):
        return {str(key): child for key, child in value.items()}
    return dict(enumerate(value)) if isinstance(value, list) else {}


def get_value(value: Any, key_path: KeyPath) -> Any:
    for segment in key_path:
        value = get_children(value).get(segment)
    return value


def copy_with_value(container: Any, key_path: KeyPath, value: Any) -> Any:
    """Return a copy of `container` with `value` at `key_path`.

    None removes the entry, and an index past the end of a list appends.
    """
    if not key_path:
        return value
    segment, container_type = key_path[0], list if isinstance(key_path[0], int) else dict
    children = get_children(container) if isinstance(container, container_type) else {}
    children[segment] = copy_with_value(children.get(segment), key_path[1:], value)
    if children[segment] is None:
        del children[segment]
    return list(children.values()) if container_type is list else children


def iter_leaves(value: Any, key_path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    if not isinstance(value, dict | list):
        yield key_path, value
    for segment, child in get_children(value).items():
        yield from iter_leaves(child, (*key_path, segment))


def iter_strings(values: Any) -> Iterator[tuple[KeyPath, str]]:
    return ((key_path, leaf) for key_path, leaf in iter_leaves(values) if isinstance(leaf, str))


def to_json_value(value: Any) -> Any:
    """Convert `value` to JSON types. YAML also has infinity, sets, bytes and non-string keys."""
    match value:
        case dict():
            return {key: to_json_value(child) for key, child in get_children(value).items()}
        case list():
            return [to_json_value(child) for child in value]
        case None | bool() | str():
            return value
        case int():
            return int(value)
        case float() if math.isfinite(value):
            return float(value)
    return str(value)
