"""Creates, lists and revokes tokens, and authenticates requests."""

import secrets
from collections.abc import Mapping
from contextlib import suppress

from cortex_worker.admin.queries import tokens
from cortex_worker.audit import queries as audit_queries
from cortex_worker.base.errors import ConfigError, TooManyRequests, Unauthorized, Unavailable
from cortex_worker.config.installation import Login
from cortex_worker.config.settings import MIN_TOKEN_LENGTH, read_secret
from cortex_worker.db.connection import Database
from cortex_worker.engine import Engine
from cortex_worker.models.audit import AuditEntry
from cortex_worker.models.identity import (
    Actor,
    Grant,
    Scope,
    Token,
    build_not_found_error,
    hash_token,
)
from cortex_worker.ratelimit.counters import CounterKey, acquire_capacity

TOKEN_PREFIX = "cortex_"  # Lets a secret scanner recognise a leaked token.
MAX_FAILED_LOGINS_PER_MINUTE = 10


async def create_token(db: Database, actor: Actor, grant: Grant) -> tuple[str, Token]:
    token_text = TOKEN_PREFIX + secrets.token_hex(24)
    async with db.transaction() as tx:
        token = await tokens.insert_token(
            tx, **dict(grant), id=secrets.token_hex(6), digest=hash_token(token_text)
        )
        scopes = ",".join(sorted(grant.scopes))
        audit_entry = AuditEntry.from_actor(
            actor, "token.create", f"token:{token.id}", token.user_id, scopes=scopes
        )
        await audit_queries.insert_entries(tx, audit_entry)
    return token_text, token


async def list_tokens(db: Database) -> list[Token]:
    return await tokens.fetch_tokens(db)


async def revoke_token(db: Database, actor: Actor, token_id: str) -> Token:
    async with db.transaction() as tx:
        if (token := await tokens.revoke_token(tx, token_id)) is None:
            raise build_not_found_error("such token")
        await audit_queries.insert_entries(
            tx, AuditEntry.from_actor(actor, "token.revoke", f"token:{token.id}", token.user_id)
        )
    return token


def _read_password(name: str, login: Login) -> str:
    """Return the login's password from the environment.

    It needs a service token's minimum length, because failed logins are not counted while Redis is
    unavailable.
    """
    password = read_secret(login.password_env_var, f"the password of {name}")
    if len(password) < MIN_TOKEN_LENGTH:
        raise ConfigError(f"{login.password_env_var} needs {MIN_TOKEN_LENGTH} characters or more.")
    return password


class Authenticator:
    """Authenticates requests.

    User tokens are not cached, so revocation takes effect immediately.
    """

    def __init__(self, engine: Engine, service_tokens: Mapping[str, frozenset[Scope]]) -> None:
        self._engine, self._api_config = engine, engine.config.api
        limit = self._api_config.service_requests_per_minute
        self._service_actors = {
            hash_token(token): Actor(f"service:{number}", None, scopes, limit)
            for number, (token, scopes) in enumerate(service_tokens.items(), start=1)
        }
        self._login_actors = {
            hash_token(f"{name}:{_read_password(name, login)}"): Actor(
                f"login:{name}", name, frozenset(login.scopes), self._api_config.requests_per_minute
            )
            for name, login in engine.config.ui.auth.users.items()
        }

    async def authenticate_login(self, name_and_password: str) -> Actor:
        """Return the actor for `name:password`.

        After too many failures the correct password is rejected too. Otherwise a brute-force attack
        could continue.
        """
        actor = self._login_actors.get(hash_token(name_and_password))
        # Unknown names are counted like real ones, in a bounded number of counters.
        counter_key = f"guesses:{hash_token(name_and_password.partition(':')[0])[:3]}"
        with suppress(Unavailable):
            increments = {} if actor else {CounterKey.from_ttl("wrong", 60): 1}
            if (
                sum((await self._engine.pubsub.update_counters(counter_key, increments)).values())
                > MAX_FAILED_LOGINS_PER_MINUTE
            ):
                message = "Too many wrong passwords for this name. Wait a minute, or use a token."
                raise TooManyRequests(message, retry_after=60)
        if actor:
            return actor
        raise Unauthorized("The name or the password is wrong.")

    async def authenticate_token(self, secret: str) -> Actor:
        """Return the actor for the token `secret`.

        The lookup is by digest, so timing reveals nothing.
        """
        if service_actor := self._service_actors.get(hash_token(secret)):
            return service_actor
        if secret.startswith(TOKEN_PREFIX) and (
            token := await tokens.find_valid_token(self._engine.db, secret)
        ):
            limit = token.requests_per_minute or self._api_config.requests_per_minute
            return Actor(f"token:{token.id}", token.user_id, token.scopes, limit)
        raise Unauthorized("Send a valid token, as `Authorization: Bearer TOKEN`.")

    async def count_request(self, actor: Actor) -> None:
        """Enforce the actor's rate limit.

        It is skipped while Redis is unavailable, to keep accepting work.
        """
        if not (limit := actor.requests_per_minute):
            return
        increments = {CounterKey.from_ttl("requests", 60): 1}
        try:
            retry_delays = await acquire_capacity(
                self._engine.pubsub, actor.name, increments, {"requests": limit}
            )
        except Unavailable:
            return
        for seconds in retry_delays.values():
            message = f"This token is over its limit of {limit:,} requests a minute."
            raise TooManyRequests(message, retry_after=seconds)
