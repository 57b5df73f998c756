"""The base class and field types shared by all sections of cortex.yaml."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    PlainSerializer,
    PlainValidator,
    StringConstraints,
    TypeAdapter,
    ValidationError,
    ValidationInfo,
    WithJsonSchema,
    model_validator,
)
from pydantic_core import PydanticCustomError

from cortex_worker.base.text import suggest_name
from cortex_worker.config.functions import get_function_name


class Section(BaseModel):
    model_config = ConfigDict(
        frozen=True, extra="forbid", coerce_numbers_to_str=True, use_attribute_docstrings=True
    )

    @model_validator(mode="before")
    @classmethod
    def _validate_keys(cls, raw_value: Any) -> Any:
        if not isinstance(raw_value, dict):
            return raw_value
        for key in raw_value:
            if key not in cls.model_fields:
                raise build_field_error(
                    f"unknown key; {suggest_name(str(key), cls.model_fields)}", key
                )
        return {key: value for key, value in raw_value.items() if value is not None}


def build_field_error(message: str, *key_path: str | int) -> PydanticCustomError:
    """Build a validation error for `key_path`, relative to the section that is being validated."""
    return PydanticCustomError("misfit", "{message}", {"message": message, "where": key_path})


def _resolve_path(path: Path, info: ValidationInfo) -> Path:
    if "\0" in str(path):
        raise build_field_error("a path cannot contain a NUL character")
    base_directory: Path = (info.context or {}).get("folder") or Path.cwd()
    try:
        return base_directory / path.expanduser()
    except RuntimeError:
        raise build_field_error(f"cannot find the home directory for '{path.parts[0]}'") from None


LocalPath = Annotated[Path, AfterValidator(_resolve_path)]
Seconds = Annotated[float, Field(gt=0, le=365 * 86_400)]
PositiveCount = Annotated[int, Field(ge=1, le=1_000_000_000)]
Url = Annotated[str, StringConstraints(pattern=r"^https?://[^\s/]\S*$")]
EnvVarName = Annotated[str, StringConstraints(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")]
_FUNCTION_NAME_ADAPTER: TypeAdapter[str] = TypeAdapter(
    Annotated[str, StringConstraints(pattern=r"^[\w.]+[:.]\w+$")]
)


def _validate_function(raw_value: Any) -> Any:
    try:
        return (
            raw_value if callable(raw_value) else _FUNCTION_NAME_ADAPTER.validate_python(raw_value)
        )
    except ValidationError:
        raise build_field_error("expected a function name as `module:function`") from None


# A `module:function` string, or a callable that was passed to the builder.
FunctionReference = Annotated[
    str | Callable[..., Any],
    PlainValidator(_validate_function),
    PlainSerializer(get_function_name, when_used="json"),
    WithJsonSchema(_FUNCTION_NAME_ADAPTER.json_schema()),
]
