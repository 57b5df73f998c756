"""Principals, actors and tokens: who makes a request, and on whose behalf."""

import hashlib
import re
from datetime import datetime
from enum import StrEnum
from typing import Annotated, NamedTuple, Self
from zlib import crc32

from pydantic import AfterValidator, BaseModel, Field, TypeAdapter, model_validator

from cortex_worker.base.errors import Forbidden, InvalidRequest, NotFound
from cortex_worker.base.text import Label

MAX_CHAIN_LENGTH = 16
DEFAULT_USER = "default"  # Used when a request specifies no user.


class PrincipalType(StrEnum):
    USER = "user"
    SYSTEM = "system"
    AGENT = "agent"


def _get_principal_type(principal_id: str) -> PrincipalType:
    prefix, colon, _ = principal_id.partition(":")
    return PrincipalType(prefix) if colon and prefix in ("system", "agent") else PrincipalType.USER


class Principal(BaseModel, frozen=True, extra="forbid"):
    principal_id: Label
    principal_type: PrincipalType
    delegation_chain: tuple[Label, ...] = Field(
        default=(), max_length=MAX_CHAIN_LENGTH, fail_fast=True
    )

    @model_validator(mode="after")
    def _validate_id_format(self) -> Self:
        principal_type = self.principal_type
        if principal_type is PrincipalType.USER:
            if _get_principal_type(self.principal_id) is not principal_type:
                raise ValueError("a user's id cannot start with 'system:' or 'agent:'")
        elif not re.fullmatch(rf"{principal_type}:[\w-]+", self.principal_id, re.ASCII):
            raise ValueError(
                f"the id must be '{principal_type}:NAME', of letters, digits, '-' and '_'"
            )
        return self

    @classmethod
    def from_user_id(cls, user_id: str) -> Self:
        return cls(principal_id=user_id, principal_type=_get_principal_type(user_id))

    @classmethod
    def system(cls, name: str) -> Self:
        return cls.from_user_id(f"system:{name}")

    @classmethod
    def agent(cls, name: str, delegated_by: Principal | None = None) -> Self:
        chain = (*delegated_by.delegation_chain, delegated_by.principal_id) if delegated_by else ()
        return cls(
            principal_id=f"agent:{name}", principal_type=PrincipalType.AGENT, delegation_chain=chain
        )


def build_agent_id(name: str) -> str:
    """Return a valid principal id for any `name`. Collisions are rare."""
    slug = re.sub(r"[^a-z0-9]+", "_", name.lower()).strip("_")[:48]
    return f"agent:{slug if name.isascii() and slug else f'{slug}_{crc32(name.encode()):x}'}"


def resolve_caller(
    chain: object, user_id: str | None, callee: str
) -> tuple[str | None, Principal | None]:
    """Return the originating user id and the principal for a call from another agent.

    `chain` starts with the originating user. A token that is bound to `user_id` can specify the
    intermediate agents, but no other origin.
    """
    hops = TypeAdapter(list[Label]).validate_python(chain or [])
    if callee in hops or len(hops) > MAX_CHAIN_LENGTH:
        chain_text = " > ".join([*hops[: MAX_CHAIN_LENGTH + 1], callee])
        raise InvalidRequest(
            f"The delegation chain has a loop or is too long: {chain_text}", code="delegation_loop"
        )
    if user_id:
        hops = [
            user_id,
            *(
                hop
                for hop in hops
                if _get_principal_type(hop) is PrincipalType.AGENT and hop != user_id
            ),
        ]
    if not hops:
        return None, None
    return hops[0], Principal(
        principal_id=hops[-1],
        principal_type=_get_principal_type(hops[-1]),
        delegation_chain=tuple(hops[:-1]),
    )


class Scope(StrEnum):
    READ = "read"
    WRITE = "write"
    ADMIN = "admin"
    MONITOR = "monitor"  # Metrics, demand and workers, but no user data.


class Actor(NamedTuple):
    name: str  # The name recorded in the ledger.
    user_id: str | None = None  # None for a service, which may act for any user.
    scopes: frozenset[Scope] = frozenset(Scope)
    requests_per_minute: int | None = None

    def resolve_user_filter(self, requested_user_id: str | None) -> str | None:
        """Return the user to filter by, or None for all users. Raise Forbidden for another user."""
        if self.user_id and requested_user_id not in (None, self.user_id):
            raise Forbidden(f"This token can only act for user '{self.user_id}'.")
        return self.user_id or requested_user_id

    def resolve_user_id(self, requested_user_id: str | None) -> str:
        """Return the single user that a call applies to, by default `DEFAULT_USER`."""
        return self.resolve_user_filter(requested_user_id) or DEFAULT_USER

    def require_owner(self, user_id: str, description: str) -> None:
        """Raise NotFound if `user_id` is another user, to hide that the resource exists."""
        if self.user_id not in (None, user_id):
            raise build_not_found_error(description)

    @property
    def is_operator(self) -> bool:
        return self.user_id is None or Scope.ADMIN in self.scopes

    def require_scope(self, required_scope: Scope) -> None:
        if not self.scopes & {required_scope, Scope.ADMIN}:
            raise Forbidden(f"This token lacks the `{required_scope}` scope.")

    def require_operator(self) -> None:
        if not self.is_operator:
            raise Forbidden("This needs a service token, or the `admin` scope.")


SYSTEM_ACTOR = Actor("cortex")  # For actions that the engine initiates.
# A tab is invalid in a user id, so this matches no user.
ANONYMOUS_ACTOR = Actor("anonymous", "\t", frozenset())


def build_not_found_error(description: str) -> NotFound:
    return NotFound(f"There is no {description}.")


class Grant(BaseModel, frozen=True):
    user_id: Annotated[
        Label, AfterValidator(lambda user_id: Principal.from_user_id(user_id).principal_id)
    ]
    scopes: frozenset[Scope] = Field(min_length=1)
    requests_per_minute: int | None = Field(default=None, ge=1, le=1_000_000_000)


class Token(Grant, frozen=True):
    id: str
    created_at: datetime
    revoked_at: datetime | None


def hash_token(token: str) -> str:
    """Return the SHA-256 of `token`. Tokens are random, so a fast hash is sufficient."""
    return hashlib.sha256(token.encode(errors="replace")).hexdigest()
