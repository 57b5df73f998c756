"""The `memory` section: facts that are shared across a user's sessions."""

from pydantic import Field

from cortex_worker.config.section import Seconds, Section
from cortex_worker.models.memory import FactScope, MemorySettings


class Memory(Section):
    enabled: bool = False
    """Recalls facts before a session, and captures facts after it with one extra model call."""
    capture: bool = True
    """If false, this agent only recalls the facts that the user's other agents captured."""
    scopes: tuple[FactScope, ...] = Field(default=tuple(FactScope), min_length=1)
    """The scopes of the facts that this agent recalls and captures."""
    max_tokens: int = Field(default=1000, ge=100, le=16_000)
    """Maximum tokens that recalled facts add to a prompt."""
    guidance: str = ""
    """Added to the capture prompt: which facts to store, and which never to store."""
    timeout_seconds: Seconds = 60
    """Timeout for one attempt at recall or capture. The answer is returned even if capture times
    out."""
    in_batches: bool = False
    """Batch items recall their user's facts. Items never capture, so they share no data."""
    in_schedules: bool = False
    """The runs of a schedule share memory."""
    outlives_history: bool = False
    """Keeps a fact when retention deletes the session that last stated the fact."""

    @property
    def session_settings(self) -> MemorySettings | None:
        return MemorySettings.model_validate(self, from_attributes=True) if self.enabled else None
