"""SQL that exports every row of user data in its stored form, and imports it again."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterable
from functools import cache
from itertools import batched, groupby
from typing import Annotated, Any

from pydantic import Field, FiniteFloat, TypeAdapter, ValidationError
from sqlalchemy import Column, Table, Text, select, tuple_, type_coerce
from sqlalchemy.dialects.postgresql import insert

from cortex_worker.audit import queries as audit_queries
from cortex_worker.base.errors import Conflict, InvalidRequest, format_validation_error
from cortex_worker.budgets import queries as budget_queries
from cortex_worker.db import tables
from cortex_worker.db.columns import Cipher, Json
from cortex_worker.db.connection import Connection, Database
from cortex_worker.db.query import Query, Row, bind_column, bind_columns
from cortex_worker.db.schema import HEAD, get_revision_columns
from cortex_worker.memory.queries import keywords as keyword_queries
from cortex_worker.models.audit import AuditEntry
from cortex_worker.schedules import queries as schedule_queries
from cortex_worker.sessions.queries import admission_queue

# The other tables hold derived data, or the state and metrics of processes.
EXPORTED_TABLES = {
    name: tables.metadata.tables[name]
    for name in (
        *("batches", "sessions", "steps", "journal", "events", "files", "remote_tasks"),
        *("schedules", "ticks", "tokens", "ledger", "outbox", "spending"),
        *("learned_types", "sightings", "blueprints", "lessons", "ants"),
        *("facts", "fact_vectors"),
    )
}
ExportLine = tuple[str, str, Row]  # (location in the file, table name, cells)
_STORABLE_TYPES: dict[type, Any] = {
    # Any constraint makes pydantic reject an unpaired surrogate.
    str: Annotated[str, Field(min_length=0)],
    int: Annotated[int, Field(ge=-(2**63), lt=2**63)],
    float: FiniteFloat,
}


@cache
def _build_page_query(table: Table, is_first_page: bool) -> Query:
    key_columns = list(table.primary_key)
    cells = (
        type_coerce(column, Text).label(column.name) if isinstance(column.type, Json) else column
        for column in table.c
    )
    statement = select(*cells).order_by(*key_columns).limit(1 if table is tables.files else 200)
    return Query(
        statement
        if is_first_page
        else statement.where(tuple_(*key_columns) > tuple_(*map(bind_column, key_columns)))
    )


async def export_rows(db: Database) -> AsyncIterator[tuple[str, Row]]:
    """Yield (table name, row) pairs from one snapshot. Encrypted cells stay encrypted."""
    async with db.open_snapshot() as tx:
        for name, table in EXPORTED_TABLES.items():
            last_row: Row = {}
            while rows := await tx.run(_build_page_query(table, not last_row), **last_row):
                for last_row in rows:
                    yield name, last_row


@cache
def _build_insert_query(table: Table, column_names: tuple[str, ...]) -> Query:
    """Build the INSERT. The database fills in the defaults of columns that `column_names` omits."""
    statement = insert(table).values(bind_columns(table, column_names))
    if table is tables.spending:
        return Query(budget_queries.add_sum_on_conflict(statement))
    # `cortex migrate` stores a config's schedules before an import, and two databases may have
    # learned the same task type.
    tables_with_duplicates = (
        tables.schedules,
        tables.ticks,
        tables.learned_types,
        tables.sightings,
    )
    return Query(
        statement.on_conflict_do_nothing() if table in tables_with_duplicates else statement
    )


@cache
def _build_cell_parser(column: Column[Any]) -> Callable[[Any, Cipher], Any]:
    if isinstance(column_type := column.type, Json):
        text_adapter = TypeAdapter(str)
        return lambda cell, cipher: column_type.adapter.validate_json(
            cipher.decrypt(text_adapter.validate_python(cell))
        )
    value_adapter = TypeAdapter(
        _STORABLE_TYPES.get(column_type.python_type, column_type.python_type)
    )
    return lambda cell, _: value_adapter.validate_python(cell)


async def _get_export_columns(revision: str) -> dict[str, tuple[str, ...]]:
    """Return the column names of each table in an export of the schema at `revision`."""
    if revision == HEAD:
        return {name: tuple(table.c.keys()) for name, table in EXPORTED_TABLES.items()}
    columns = await asyncio.to_thread(get_revision_columns, revision)
    return {name: tuple(columns[name]) for name in EXPORTED_TABLES.keys() & columns.keys()}


def _parse_row(line: ExportLine, cipher: Cipher, columns: dict[str, tuple[str, ...]]) -> Row:
    location, table_name, cells = line
    if table_name not in columns:
        raise InvalidRequest(f"{location}: the export's revision has no table {table_name[:100]!r}")
    if mismatched_columns := cells.keys() ^ set(columns[table_name]):
        column_name = min(mismatched_columns)
        qualifier = "an unknown" if column_name in cells else "no"
        raise InvalidRequest(
            f"{location}: this row of {table_name} has {qualifier} column {column_name[:100]!r}"
        )
    row = {}
    for column in (
        EXPORTED_TABLES[table_name].c[column_name] for column_name in columns[table_name]
    ):
        try:
            is_null = (cell := cells[column.name]) is None and column.nullable
            row[column.name] = None if is_null else _build_cell_parser(column)(cell, cipher)
        except ValidationError as error:
            raise InvalidRequest(
                f"{location}: {column.name}: {format_validation_error(error)}"
            ) from None
    return row


async def _restore_schedule_state(tx: Connection, row: Row) -> None:
    """Give a config's schedule that has no tick yet the state of its exported `row`."""
    stored = await schedule_queries.lock_schedule(tx, row["name"])
    if not (stored and stored.in_config and row["in_config"]):
        return
    ticks, _ = await schedule_queries.find_ticks(tx, stored.name, 1)
    if ticks:
        return
    stored.paused |= row["paused"]
    if (stored.timing, stored.starts_a_batch) == (row["timing"], row["starts_a_batch"]):
        stored.pin, stored.next_at = row["pin"], row["next_at"]
    await schedule_queries.save_schedule(tx, stored)


async def _insert_rows(tx: Connection, table: Table, query: Query, rows: Iterable[Row]) -> None:
    if table is tables.facts:  # Rebuild the keyword index with this database's key.
        for chunk in batched(rows, 1000, strict=False):
            await tx.run_each(query, chunk)
            await keyword_queries.index_facts(tx, chunk)
    elif table is tables.schedules:
        for row in rows:
            await _restore_schedule_state(tx, row)
            await tx.run_each(query, [row])
    else:
        await tx.run_each(query, rows)


async def import_rows(
    db: Database,
    lines: Iterable[ExportLine],
    revision: str,
    map_owner: Callable[[str], str],
    audit_entry: AuditEntry,
) -> None:
    """Import `lines` atomically. `revision` is the schema revision of the export, at most HEAD."""
    queue_lengths: Counter[Any] = Counter()
    columns = await _get_export_columns(revision)

    def prepare_row(line: ExportLine) -> Row:
        row = _parse_row(line, tx.cipher, columns)
        if "owner" in row:
            row["owner"] = map_owner(row["owner"])
        if line[1] == "sessions" and (queue_key := admission_queue.get_row_key(row)):
            queue_lengths[queue_key] += 1
        return row

    try:
        async with db.open_snapshot() as tx:
            for name, group in groupby(
                ((line[1], prepare_row(line)) for line in lines), lambda pair: pair[0]
            ):
                rows = (row for _, row in group)
                await _insert_rows(
                    tx,
                    EXPORTED_TABLES[name],
                    _build_insert_query(EXPORTED_TABLES[name], columns[name]),
                    rows,
                )
            for queue_key, length in queue_lengths.items():
                await admission_queue.resize_queue(tx, queue_key, length)
            await audit_queries.insert_entries(tx, audit_entry)
    except db.rejected_row_errors as error:
        cause = str(error).splitlines()[0]
        raise Conflict(
            f"Nothing was imported. Some rows may already exist in the database. ({cause})"
        ) from None
