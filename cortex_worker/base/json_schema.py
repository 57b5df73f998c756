"""JSON Schema validation in the draft that a schema declares.

jsonschema is slow to import, so the import is lazy.
"""

from collections.abc import Mapping
from itertools import islice
from textwrap import shorten
from typing import Any

lazy from jsonschema import SchemaError, validators
lazy from referencing import Registry


def find_schema_error(schema: Mapping[str, Any]) -> str | None:
    try:
        validators.validator_for(schema).check_schema(dict(schema))
    except SchemaError as error:
        return f"{error.json_path}: {error.message}"
    return None


def describe_violations(value: Any, schema: Mapping[str, Any]) -> str:
    """Describe up to 10 violations of `schema` by `value`, or return "" if there are none.

    A remote `$ref` is never fetched.
    """
    validator_class = validators.validator_for(schema)
    validator = validator_class(
        schema, registry=Registry(), format_checker=validator_class.FORMAT_CHECKER
    )
    return " ".join(
        f"{error.json_path}: {_shorten_message(error.message)}."
        for error in islice(validator.iter_errors(value), 10)
    )


def _shorten_message(message: str) -> str:
    """Cut the middle of a long `message`, which starts with the value and ends with the reason."""
    return message if len(message) < 300 else f"{shorten(message[:200], 100)} {message[-150:]}"
