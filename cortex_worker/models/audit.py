"""Audit ledger entries. They contain no user text, so they can outlive their subject."""

from datetime import UTC, datetime
from typing import Literal, Self

from pydantic import BaseModel, Field, JsonValue

from cortex_worker.base.ids import generate_id
from cortex_worker.base.text import Label
from cortex_worker.models.calls import JournalEntry
from cortex_worker.models.common import Paging
from cortex_worker.models.events import Event
from cortex_worker.models.identity import Actor, Principal


class AuditEntry(BaseModel, frozen=True):
    id: str = Field(default_factory=generate_id)
    at: datetime = Field(default_factory=lambda: datetime.now(UTC))
    actor: str
    principal: Principal | None  # The principal acted for, with its delegation chain.
    action: str
    subject: str
    user_id: str | None  # The user who owns the subject.
    detail: dict[str, JsonValue]

    @classmethod
    def from_actor(
        cls,
        actor: Actor,
        action: str,
        subject: str,
        user_id: str | None = None,
        principal: Principal | None = None,
        /,
        **detail: JsonValue,
    ) -> Self:
        actor_principal = Principal.from_user_id(actor.user_id) if actor.user_id else None
        return cls(
            actor=actor.name,
            principal=principal or actor_principal,
            action=action,
            subject=subject,
            user_id=user_id,
            detail=detail,
        )


class AuditFilter(Paging, frozen=True):
    user_id: Label | None = None
    subject: Label | None = None


class ReplayEntry(BaseModel, frozen=True):
    """One entry in a session's replay. Of `act`, `event` and `call`, only `kind`'s field is set."""

    at: datetime
    kind: Literal["act", "event", "call"]
    step: str | None = None
    act: AuditEntry | None = None
    event: Event | None = None
    call: JournalEntry | None = None
