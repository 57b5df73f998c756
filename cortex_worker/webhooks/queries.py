"""SQL for the webhook outbox.

A delivery is inserted in the transaction of the change it reports.
"""

from sqlalchemy import Double, Integer, delete, insert, select, update

from cortex_worker.audit import queries as audit_queries
from cortex_worker.db.connection import Connection, Database
from cortex_worker.db.query import NOW, Query, bind_arg, bind_columns, match_columns
from cortex_worker.db.tables import outbox
from cortex_worker.models.audit import AuditEntry
from cortex_worker.models.webhooks import Delivery

_outbox_columns = outbox.c
_next_due_at = NOW + bind_arg("seconds", Double)
_due_deliveries = (
    select(_outbox_columns.id)
    .where(_outbox_columns.due_at <= NOW)
    .order_by(_outbox_columns.due_at)
    .limit(bind_arg("limit", Integer))
    .with_for_update(skip_locked=True)
    .cte("due")
    .prefix_with("MATERIALIZED")
)
_INSERT_DELIVERY = Query(
    insert(outbox).values(bind_columns(outbox, Delivery._fields) | {"due_at": NOW})
)
_LEASE_DUE_DELIVERIES = Query(
    update(outbox)
    .where(_outbox_columns.id.in_(select(_due_deliveries.c.id)))
    .values(due_at=_next_due_at, attempts=_outbox_columns.attempts + 1)
    .returning(*(_outbox_columns[name] for name in Delivery._fields))
)
_RESCHEDULE_DELIVERY = Query(
    update(outbox).where(*match_columns(_outbox_columns.id)).values(due_at=_next_due_at)
)
_DELETE_DELIVERY = Query(
    delete(outbox).where(*match_columns(_outbox_columns.id)).returning(_outbox_columns.id),
    audit_queries.build_insert,
)


async def insert_delivery(tx: Connection, delivery: Delivery) -> None:
    await tx.run_each(_INSERT_DELIVERY, [delivery._asdict()])


async def lease_due_deliveries(db: Database, limit: int, lease_seconds: float) -> list[Delivery]:
    """Return up to `limit` due deliveries, and count an attempt for each.

    They become due again after `lease_seconds`, in case this process dies before it sends them.
    """
    return [
        Delivery(**row)
        for row in await db.run(_LEASE_DUE_DELIVERIES, limit=limit, seconds=lease_seconds)
    ]


async def reschedule_delivery(db: Database, delivery_id: str, delay_seconds: float) -> None:
    await db.run(_RESCHEDULE_DELIVERY, id=delivery_id, seconds=delay_seconds)


async def finish_delivery(db: Database, delivery_id: str, audit_entry: AuditEntry) -> None:
    await db.run(_DELETE_DELIVERY, id=delivery_id, **audit_queries.build_row(audit_entry))
