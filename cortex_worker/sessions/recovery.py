"""Finds steps and sessions that have stopped making progress, and advances them.

`maintenance.py` runs the recovery functions in each round, and all of them are idempotent. Recovery
reads the database and never relies on the broker to redeliver a message.

The step of a killed worker is recovered as follows:

 1. The worker's heartbeats stop (`worker/worker.py`). After `HEARTBEAT_TIMEOUT_SECONDS`, the
    worker counts as dead (`queries/workers.py`).
 2. `rescue_orphaned_steps` finds the `RUNNING` steps of dead workers, and
    `mutations.rescue_steps` makes them `PENDING`.
 3. In the same transaction, `transitions.apply_transitions` marks them `SENT`. After the commit,
    `advance_session` publishes new messages.
 4. Another worker claims the step (`worker/executor.py`), which increments `Step.fence`. Writes
    with the old fence are rejected (`queries/claims.py`), in case the old worker was only frozen.
 5. The new worker reruns the step from its start (`worker/step_runner.py`). Calls that are in the
    journal return their stored results instead of being repeated.
"""

import asyncio
from functools import partial

from cortex_worker.engine import FLEET, Engine
from cortex_worker.models.records import Step
from cortex_worker.sessions import mutations
from cortex_worker.sessions.advance import advance_sessions
from cortex_worker.sessions.queries import recovery as recovery_queries
from cortex_worker.sessions.queries import workers

# The time allowed from a step's `sent_at` to its claim, when a worker has a free slot.
MAX_TRANSIT_SECONDS = 2


async def rescue_orphaned_steps(engine: Engine) -> None:
    """Requeue each running step whose worker has no recent heartbeat."""
    claims = await recovery_queries.fetch_orphaned_claims(engine.db, engine.owner)
    session_ids = (claim.session_id for claim in claims)
    await advance_sessions(engine, session_ids, partial(mutations.rescue_steps, claims=claims))


async def resend_lost_messages(engine: Engine, now: float) -> None:
    """Resend the `SENT` steps whose messages were lost.

    A message counts as lost only if its queue is empty or a later message has been claimed. A
    message that is still queued is thus never duplicated, even with a long queue or no workers.
    """
    overdue_before = now - MAX_TRANSIT_SECONDS
    if not (
        unclaimed_groups := await recovery_queries.fetch_unclaimed_groups(
            engine.db, engine.owner, overdue_before
        )
    ):
        return
    latest_claimed_sent_at = await recovery_queries.fetch_latest_claimed_sent_at(
        engine.db, engine.owner
    )
    empty_queues = {
        queue
        for queue in {group.queue for group in unclaimed_groups}
        if await engine.broker.is_queue_empty(queue)
    }
    lost_before = {}
    for session_id, queue, is_batch, sent_at in unclaimed_groups:
        # Single requests have a higher priority, so their claims do not show that a batch
        # message was lost.
        newest_claimed_sent_at = max(
            latest_claimed_sent_at.get((queue, True), 0),
            latest_claimed_sent_at.get((queue, is_batch), 0),
        )
        if sent_at < (
            cutoff := overdue_before
            if queue in empty_queues
            else newest_claimed_sent_at - MAX_TRANSIT_SECONDS
        ):
            lost_before[session_id, queue] = cutoff

    def is_lost(step: Step) -> bool:
        return (step.sent_at or 0) < lost_before.get((step.session_id, step.queue), 0)

    session_ids = (session_id for session_id, _ in lost_before)
    await advance_sessions(
        engine, session_ids, partial(mutations.requeue_lost_steps, is_lost=is_lost)
    )


async def is_owner_dead(engine: Engine, owner: str) -> bool:
    """Return whether the embedded process `owner` is dead.

    Blocks until that process sends another heartbeat or its last heartbeat expires.
    """
    if owner in (FLEET, engine.owner):
        return False
    first_seen_at = last_seen_at = await workers.fetch_last_heartbeat_time(engine.db, owner)
    while last_seen_at is not None and last_seen_at == first_seen_at:
        await asyncio.sleep(0.2)
        last_seen_at = await workers.fetch_last_heartbeat_time(engine.db, owner)
    return last_seen_at is None


async def advance_stalled_sessions(engine: Engine) -> None:
    """Advance sessions with a lost chord callback, an elapsed backoff or an expired question."""
    await advance_sessions(
        engine, await recovery_queries.fetch_stalled_session_ids(engine.db, engine.owner)
    )
