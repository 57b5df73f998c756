"""SQL for user tokens. Only their digests are stored."""

from sqlalchemy import func, insert, or_, select, update

from cortex_worker.db.connection import Connection, Database
from cortex_worker.db.query import NOW, Query, bind_columns, match_columns
from cortex_worker.db.tables import tokens
from cortex_worker.models.identity import Token, hash_token

_token_columns = tokens.c
_INSERT_TOKEN = Query(
    insert(tokens)
    .values(bind_columns(tokens, _token_columns.keys()) | {"created_at": NOW, "revoked_at": None})
    .returning(*_token_columns)
)
_VALID_TOKEN = Query(
    select(tokens).where(*match_columns(_token_columns.digest), _token_columns.revoked_at.is_(None))
)
_ALL_TOKENS = Query(select(tokens).order_by(_token_columns.created_at))
_REVOKE_TOKEN = Query(
    update(tokens)
    .where(or_(*match_columns(_token_columns.id, _token_columns.digest)))
    .values(revoked_at=func.coalesce(_token_columns.revoked_at, NOW))
    .returning(*_token_columns)
)


async def insert_token(tx: Connection, **fields: object) -> Token:
    return Token(**(await tx.run(_INSERT_TOKEN, **fields))[0])


async def find_valid_token(db: Database, secret: str) -> Token | None:
    return next(
        (Token(**row) for row in await db.run(_VALID_TOKEN, digest=hash_token(secret))), None
    )


async def fetch_tokens(db: Database) -> list[Token]:
    return [Token(**row) for row in await db.run(_ALL_TOKENS)]


async def revoke_token(tx: Connection, id_or_secret: str) -> Token | None:
    """Revoke and return the token that has this id or secret. Return None if there is none."""
    return next(
        (
            Token(**row)
            for row in await tx.run(_REVOKE_TOKEN, id=id_or_secret, digest=hash_token(id_or_secret))
        ),
        None,
    )
