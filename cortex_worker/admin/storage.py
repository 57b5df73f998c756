"""Exports, imports and prunes the database.

An export is JSON Lines: a header, one line per row, and a trailer with each table's row count.
"""

import json
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, TextIO

from cortex_worker.admin.queries import export as export_queries
from cortex_worker.admin.queries import retention
from cortex_worker.audit import queries as audit_queries
from cortex_worker.base.errors import InvalidRequest
from cortex_worker.db.connection import Database
from cortex_worker.db.schema import HEAD, REVISIONS
from cortex_worker.engine import DEV, FLEET
from cortex_worker.models.audit import AuditEntry
from cortex_worker.models.identity import Actor
from cortex_worker.schedules import queries as schedule_queries

EXPORT_HEADER = {"format": "cortex-export", "version": 1}


async def export_database(db: Database, actor: Actor, output: TextIO) -> Counter[str]:
    row_counts: Counter[str] = Counter()
    print(json.dumps(EXPORT_HEADER | {"revision": HEAD}), file=output)
    async for table, row in export_queries.export_rows(db):
        print(json.dumps({"table": table, "row": row}), file=output)
        row_counts[table] += 1
    print(json.dumps({"end": row_counts}), file=output)
    async with db.transaction() as tx:
        await audit_queries.insert_entries(
            tx, AuditEntry.from_actor(actor, "storage.export", "storage", rows=row_counts.total())
        )
    return row_counts


async def import_database(
    db: Database, actor: Actor, lines: Iterable[str], file_name: str, is_for_fleet: bool
) -> Counter[str]:
    """Import an export's `lines`, and return the row count of each table.

    Unfinished work continues on the fleet if `is_for_fleet`, or else in `cortex dev` or the process
    that resumes it.
    """

    def map_owner(owner: str) -> str:
        return FLEET if is_for_fleet else DEV if owner == FLEET else owner

    row_counts: Counter[str] = Counter()
    audit_entry = AuditEntry.from_actor(actor, "storage.import", "storage")
    values = _parse_json_lines(lines, file_name)
    location, header = next(values, (file_name, None))
    revision = _parse_revision(location, header)
    await export_queries.import_rows(
        db, _parse_rows(values, location, row_counts), revision, map_owner, audit_entry
    )
    return row_counts


def _parse_revision(location: str, header: Any) -> str:
    """Return the export's schema revision. A header without one is of the first revision."""
    revision = header.pop("revision", REVISIONS[0]) if isinstance(header, dict) else None
    if header != EXPORT_HEADER:
        raise InvalidRequest(
            f"{location}: the file is not an export, or is from a newer Cortex version"
        )
    if revision not in REVISIONS:
        raise InvalidRequest(
            f"{location}: the export has schema revision {revision!r:.20}, and this Cortex reads "
            f"revisions up to {HEAD}. Import it with a newer Cortex."
        )
    return str(revision)


def _parse_rows(
    values: Iterator[tuple[str, Any]], header_location: str, row_counts: Counter[str]
) -> Iterator[export_queries.ExportLine]:
    location = header_location
    for location, value in values:
        match value:
            case {"table": str(table), "row": dict(row)}:
                row_counts[table] += 1
                yield location, table, row
            case {"end": expected_counts} if (
                expected_counts == row_counts and next(values, None) is None
            ):
                return
            case _:
                raise InvalidRequest(f"{location}: lines have been added, lost or changed")
    raise InvalidRequest(f"{location}: the export is truncated after this line")


def _parse_json_lines(lines: Iterable[str], file_name: str) -> Iterator[tuple[str, Any]]:
    for line_number, line in enumerate(lines, start=1):
        try:
            if line.strip():
                yield f"{file_name}:{line_number}", json.loads(line)
        except (ValueError, RecursionError) as error:
            raise InvalidRequest(
                f"{file_name}:{line_number}: the line is not JSON: {error}"
            ) from None


async def prune_database(db: Database, actor: Actor, days: float) -> retention.PruneCounts:
    pruned = await retention.prune_finished_work(
        db, await schedule_queries.fetch_current_time(db) - days * 86_400
    )
    if any(pruned):
        async with db.transaction() as tx:
            audit_entry = AuditEntry.from_actor(
                actor, "storage.prune", "storage", days=days, **pruned._asdict()
            )
            await audit_queries.insert_entries(tx, audit_entry)
    return pruned
