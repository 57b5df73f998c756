"""A request's input files and its tasks' output files."""

import base64
import mimetypes
from pathlib import Path, PurePath
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, Field, PlainSerializer, WithJsonSchema

from cortex_worker.base.errors import InvalidRequest, TooLarge

MAX_FILES = 100  # Per request.
MAX_INPUT_MB = 180  # The upper bound for `file_input.max_size_mb`.
MAX_OUTPUT_FILE_BYTES = 100 * 2**20
DOCX = "application/vnd.openxmlformats-officedocument.wordprocessingml.document"
XLSX = "application/vnd.openxmlformats-officedocument.spreadsheetml.sheet"
IMAGE_MEDIA_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp")

# Python's built-in table, not the system's, so that results are the same on every machine.
_MEDIA_TYPES = mimetypes.MimeTypes().types_map[True] | {
    ".docx": DOCX,
    ".xlsx": XLSX,
    ".webp": "image/webp",
    ".md": "text/markdown",
    ".js": "text/javascript",
    **dict.fromkeys((".jsonl", ".log", ".sql", ".toml", ".yaml", ".yml"), "text/plain"),
}


def _decode_base64(value: Any) -> Any:
    return (
        base64.b64decode("".join(value.split()), validate=True) if isinstance(value, str) else value
    )


def to_base64(content: bytes) -> str:
    return base64.b64encode(content).decode()


Content = Annotated[
    bytes,
    BeforeValidator(_decode_base64),
    PlainSerializer(to_base64, when_used="json"),
    WithJsonSchema({"type": "string", "contentEncoding": "base64"}),
]
# A single path component on any operating system, without a leading dot.
FileName = Annotated[
    str, Field(max_length=120, pattern=r"^[^./\\:\x00-\x1f\x7f][^/\\:\x00-\x1f\x7f]*$")
]


class File(BaseModel, frozen=True, extra="forbid"):
    """A file's name and content. The extension of `name` determines the media type."""

    name: FileName
    content: Content = Field(repr=False)

    @classmethod
    def from_path(cls, path: str | Path) -> Self:
        try:
            with Path(path).open("rb") as file:
                content = file.read(MAX_INPUT_MB * 2**20 + 1)
        except OSError as error:
            raise InvalidRequest(f"{path}: {error.strerror}.") from None
        if len(content) > MAX_INPUT_MB * 2**20:
            raise TooLarge(
                f"{path} is over {MAX_INPUT_MB} MB, the maximum for file_input.max_size_mb."
            )
        return cls(name=Path(path).name, content=content)

    @property
    def media_type(self) -> str:
        return get_media_type(self.name)


def get_media_type(name: str) -> str:
    return _MEDIA_TYPES.get(PurePath(name).suffix.lower(), "application/octet-stream")


def build_file_name(number: int, media_type: str) -> str:
    """Return a name for an unnamed file, with the extension for `media_type`."""
    base_type = media_type.partition(";")[0].strip().lower()
    return f"file-{number}" + next(
        (extension for extension, known_type in _MEDIA_TYPES.items() if known_type == base_type), ""
    )


class FileInfo(BaseModel, frozen=True):
    path: str  # The file name, or `TASK_ID/NAME` for a task's output file.
    media_type: str
    size: int
    task_id: str | None

    @classmethod
    def from_file(cls, file: File, task_id: str | None = None) -> Self:
        path = f"{task_id}/{file.name}" if task_id else file.name
        return cls(path=path, media_type=file.media_type, size=len(file.content), task_id=task_id)
