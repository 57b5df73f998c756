"""Admits queued sessions fairly between users, within worker capacity and concurrency limits."""

import sys

from cortex_worker.engine import Engine
from cortex_worker.models.plan import DEFAULT_QUEUE
from cortex_worker.sessions.advance import advance_sessions
from cortex_worker.sessions.fairness import allocate_round_robin, allocate_to_idle_users
from cortex_worker.sessions.queries import admission_queue, workers

MAX_SESSIONS_PER_ADMISSION = 200  # Bounds the time that the lock is held.


def _get_session_limits(engine: Engine, load: admission_queue.Load) -> tuple[int, int]:
    """Return how many more sessions may start in total, and the limit per user."""
    concurrency = engine.config.agent.concurrency
    running_count = sum(load.sessions_by_user.values())
    return (
        (concurrency.max_concurrent_sessions or sys.maxsize) - running_count,
        concurrency.max_concurrent_sessions_per_user or sys.maxsize,
    )


async def admit_sessions(engine: Engine) -> int:
    """Start as many queued sessions as capacity allows, and return their number."""
    owner = engine.owner
    if not await admission_queue.has_queued_sessions(engine.db, owner):
        return 0
    async with engine.db.transaction(lock=admission_queue.ADMISSION_LOCK) as tx:
        load = await admission_queue.fetch_load(tx, owner)
        running_by_user = load.sessions_by_user
        remaining_sessions, max_per_user = _get_session_limits(engine, load)
        # A session that is between steps, or retrying during an outage, will need a slot again.
        used_slots = max(sum(running_by_user.values()), load.steps_by_queue.get(DEFAULT_QUEUE, 0))
        total_slots = await workers.count_slots(tx, owner, DEFAULT_QUEUE)
        if (
            max_admissions := min(
                2 * total_slots - sum(running_by_user.values()),
                remaining_sessions,
                MAX_SESSIONS_PER_ADMISSION,
            )
        ) <= 0:
            return 0
        users_at_limit = [
            user_id for user_id, count in running_by_user.items() if count >= max_per_user
        ]
        queues = await admission_queue.fetch_next_queues(
            tx, owner, users_at_limit, limit=max_admissions
        )
        if (free_slots := min(total_slots - used_slots, max_admissions)) > 0:
            counts_by_queue = allocate_round_robin(
                queues, free_slots, running_by_user, max_per_user
            )
        else:
            counts_by_queue = allocate_to_idle_users(queues, running_by_user)
        admitted_ids = await admission_queue.start_sessions(tx, owner, counts_by_queue)
    if len(admitted_ids) == MAX_SESSIONS_PER_ADMISSION:
        engine.admission_due.set()
    await advance_sessions(engine, admitted_ids)
    return len(admitted_ids)


async def count_demand(engine: Engine, queue: str | None) -> int:
    """Return the number of sent or running steps, plus the queued sessions within the limits."""
    load = await admission_queue.fetch_load(engine.db, engine.owner)
    steps_by_queue = load.steps_by_queue
    count = steps_by_queue.get(queue, 0) if queue else sum(steps_by_queue.values())
    if queue in (None, DEFAULT_QUEUE):
        remaining_sessions, max_per_user = _get_session_limits(engine, load)
        admissible_count = sum(
            max(0, min(queued_count, max_per_user - load.sessions_by_user.get(user_id, 0)))
            for user_id, queued_count in (
                await admission_queue.count_queued_by_user(engine.db, engine.owner)
            ).items()
        )
        count += max(0, min(admissible_count, remaining_sessions))
    return count
