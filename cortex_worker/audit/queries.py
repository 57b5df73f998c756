"""SQL for the ledger. An audit entry is inserted in the transaction of the change it records."""

from typing import Any

from sqlalchemy import FromClause, insert, select, true

from cortex_worker.db.connection import Connection, Database, QueryRunner
from cortex_worker.db.pagination import Paginator
from cortex_worker.db.query import Query, Row, bind_column
from cortex_worker.db.tables import ledger
from cortex_worker.models.audit import AuditEntry, AuditFilter
from cortex_worker.models.common import Page


def build_insert(*sources: FromClause) -> Any:
    values = select(*(bind_column(column, f"act_{column.name}") for column in ledger.c))
    statement = insert(ledger).from_select(
        ledger.c.keys(), values.select_from(*sources).where(true())
    )
    return statement.returning(ledger.c.subject)


_INSERT_ENTRY = Query(build_insert())
_LIST_ENTRIES = Paginator(select(ledger), ledger.c.id)


def build_row(audit_entry: AuditEntry) -> Row:
    return {
        "act_id": audit_entry.id,
        "act_subject": audit_entry.subject,
        "act_user_id": audit_entry.user_id,
        "act_act": audit_entry,
    }


async def insert_entries(tx: Connection, *audit_entries: AuditEntry) -> None:
    await tx.run_each(_INSERT_ENTRY, map(build_row, audit_entries))


async def find_entries(db: Database, filters: AuditFilter) -> Page[AuditEntry]:
    rows, cursor = await _LIST_ENTRIES.fetch_page(
        db, broad=["user_id"] * bool(filters.subject), **dict(filters)
    )
    return Page(data=[row["act"] for row in rows], next_cursor=cursor)


async def fetch_subject_entries(db: QueryRunner, subject: str) -> list[AuditEntry]:
    return [row["act"] async for row in _LIST_ENTRIES.iterate_rows(db, subject=subject)]
