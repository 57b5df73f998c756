"""Field types and paging that several features share."""

from datetime import datetime
from typing import Annotated, Any

from pydantic import AfterValidator, AwareDatetime, BaseModel, Field, JsonValue

from cortex_worker.base.text import (
    MAX_REQUEST_CHARS,
    Label,
    count_bytes,
    parse_json_object,
    to_json,
)


def _validate_year(time: datetime) -> datetime:
    if not 1971 <= time.year < 2200:
        raise ValueError("the year must be from 1971 to 2199")
    return time


Time = Annotated[AwareDatetime, AfterValidator(_validate_year)]


MAX_METADATA_BYTES = 65_536
MAX_PAGE_SIZE = 200


def _validate_not_blank(text: str) -> str:
    if not text.strip():
        raise ValueError("the text is blank")
    return text


def _validate_metadata(metadata: dict[str, JsonValue]) -> dict[str, JsonValue]:
    if count_bytes(to_json(metadata)) > MAX_METADATA_BYTES:
        raise ValueError(f"the metadata is over the limit of {MAX_METADATA_BYTES} bytes of JSON")
    if parse_json_object(to_json({"within a list of sessions": [[metadata]]})) is None:
        raise ValueError("the metadata contains NaN or Infinity, or is nested too deeply")
    return metadata


NonBlankText = Annotated[
    str, Field(max_length=MAX_REQUEST_CHARS), AfterValidator(_validate_not_blank)
]
Metadata = Annotated[dict[str, JsonValue], AfterValidator(_validate_metadata)]


class Paging(BaseModel, frozen=True, extra="forbid"):
    cursor: Label | None = None
    limit: int = Field(default=50, ge=1, le=MAX_PAGE_SIZE)


class UserScope(BaseModel, frozen=True, extra="forbid"):
    """Selects one user's ants, memory or blueprints."""

    # Defaults to the token's user. For blueprints, a service token's default is the shared one.
    user_id: Label | None = None


class Page[T](BaseModel):
    data: list[T]
    next_cursor: str | None = None


def build_view[View: BaseModel](view_class: type[View], record: object, **overrides: Any) -> View:
    """Build `view_class` from the same-named attributes of `record`, and from `overrides`."""
    record_fields = {
        name: getattr(record, name) for name in view_class.model_fields if hasattr(record, name)
    }
    return view_class.model_validate(record_fields | overrides)
