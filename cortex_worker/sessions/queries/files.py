"""SQL for a session's files, which are in the database so that every process can read them."""

from collections import defaultdict
from collections.abc import Sequence
from hashlib import sha256
from typing import Any

from sqlalchemy import FromClause, select, true
from sqlalchemy.dialects.postgresql import insert

from cortex_worker.db.connection import Connection, QueryRunner
from cortex_worker.db.query import (
    NOW,
    Query,
    Row,
    bind_column,
    bind_columns,
    match_any,
    match_columns,
)
from cortex_worker.db.tables import files
from cortex_worker.models.files import File, FileInfo
from cortex_worker.models.identity import build_not_found_error

_file_columns = files.c


def build_upsert(*sources: FromClause) -> Any:
    """Return an upsert of one file.

    The key is bound as `file_key`, because `key` is the journal's in a query that writes both.
    """
    columns = bind_columns(files, _file_columns.keys()) | {
        "key": bind_column(_file_columns.key, "file_key"),
        "created_at": NOW,
    }
    values = select(*columns.values())
    statement = insert(files).from_select(
        _file_columns.keys(), values.select_from(*sources).where(true())
    )
    changes = {name: statement.excluded[name] for name in ("info", "content")}
    return statement.on_conflict_do_update(
        index_elements=files.primary_key, set_=changes
    ).returning(_file_columns.key.label("file_key"))


_UPSERT_FILE = Query(build_upsert())
FILE_INFOS = Query(
    select(_file_columns.session_id, _file_columns.info).where(
        match_any(_file_columns.session_id, "ids")
    )
)
_FILE_TEXTS = Query(
    select(_file_columns.info, _file_columns.text).where(*match_columns(_file_columns.session_id))
)
_FILE_CONTENT = Query(
    select(_file_columns.content).where(*match_columns(_file_columns.session_id, _file_columns.key))
)


def _hash_path(path: str) -> str:
    """Return the row key for `path`. It is a hash, because the path may have to be encrypted."""
    return sha256(path.encode(errors="replace")).hexdigest()[:32]


def build_row(file: File, task_id: str | None, text: str | None = None) -> Row:
    info = FileInfo.from_file(file, task_id)
    return {"file_key": _hash_path(info.path), "info": info, "content": file.content, "text": text}


async def insert_input_file(tx: Connection, session_id: str, file: File, text: str | None) -> None:
    await tx.run(_UPSERT_FILE, session_id=session_id, **build_row(file, None, text))


async def fetch_infos(db: QueryRunner, session_ids: Sequence[str]) -> dict[str, list[FileInfo]]:
    return group_infos_by_session(await db.run(FILE_INFOS, ids=list(session_ids)))


def group_infos_by_session(rows: list[Row]) -> dict[str, list[FileInfo]]:
    infos_by_session = defaultdict(list)
    for row in sorted(rows, key=lambda row: row["info"].path):
        infos_by_session[row["session_id"]].append(row["info"])
    return infos_by_session


async def fetch_input_texts(db: QueryRunner, session_id: str) -> dict[str, str | None]:
    """Return the extracted text of each input file by name, or None for a file without text."""
    rows = await db.run(_FILE_TEXTS, session_id=session_id)
    return dict(sorted((row["info"].path, row["text"]) for row in rows if not row["info"].task_id))


async def fetch_file(db: QueryRunner, session_id: str, path: str) -> File:
    for row in await db.run(_FILE_CONTENT, session_id=session_id, key=_hash_path(path)):
        return File(name=path.rpartition("/")[2], content=row["content"])
    raise build_not_found_error(f"file {path}")
