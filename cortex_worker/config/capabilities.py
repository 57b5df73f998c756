"""Config sections for the built-in capabilities and for a request's input files."""

from typing import Literal

from pydantic import Field

from cortex_worker.config.section import LocalPath, PositiveCount, Seconds, Section
from cortex_worker.models.files import DOCX, IMAGE_MEDIA_TYPES, MAX_INPUT_MB, XLSX
from cortex_worker.models.webhooks import Network

BUILTIN_CAPABILITIES = (
    "web_search",
    "code_exec",
    "bash",
    "document_generation",
    "image_generation",
)


class CodeSandbox(Section):
    enabled: bool = False
    """Enables the sandbox. Required by task types with `capability_hint: code_exec`."""
    timeout_seconds: Seconds = 60
    memory_mb: PositiveCount = 1024
    """The memory limit of each process in the sandbox."""
    allow_network: bool = False
    """Gives sandboxed code the worker's network access, including private addresses."""


class WorkspaceBash(Section):
    enabled: bool = False
    hitl_enabled: Literal[True] = True
    """Every change to a workspace requires a person's approval. Cannot be false."""
    default_workspace: LocalPath | None = None
    """The workspace directory. `{user}` in the path gives each user a separate directory. The
    default is under `storage.base_path`."""


class Web(Section):
    allowed_networks: tuple[Network, ...] = ()
    """Private networks from which pages may be fetched, such as 10.0.0.0/8."""


class FileInput(Section):
    max_size_mb: float = Field(default=50, gt=0, le=MAX_INPUT_MB)
    """Maximum total size of a request's files."""
    allowed_mime_types: tuple[str, ...] = (
        "text/*",
        "application/json",
        "application/pdf",
        DOCX,
        XLSX,
        *IMAGE_MEDIA_TYPES,
    )

    @property
    def max_bytes(self) -> int:
        return int(self.max_size_mb * 2**20)
