"""Synchronises child sessions with their parent steps.

The work to do is derived from the database rows, so no notification can be lost.
"""

import asyncio
from functools import partial

from cortex_worker.engine import Engine
from cortex_worker.models.records import Claim
from cortex_worker.models.states import StepState
from cortex_worker.sessions import mutations
from cortex_worker.sessions.advance import advance_sessions
from cortex_worker.sessions.queries import children as child_queries
from cortex_worker.sessions.queries import claims


async def cancel_orphaned_sessions(engine: Engine) -> None:
    """Cancel each child session whose parent step has finished, and then its descendants."""
    cancelled_ids: set[str] = set()
    while (
        orphan_ids := set(await child_queries.fetch_orphaned_session_ids(engine.db)) - cancelled_ids
    ):
        await advance_sessions(engine, orphan_ids, mutations.cancel_session)
        cancelled_ids |= orphan_ids


async def wake_parent_steps(engine: Engine) -> None:
    parent_steps = await child_queries.fetch_steps_to_wake(engine.db, engine.owner)
    await asyncio.gather(*(_wake_parent_step(engine, *parent_step) for parent_step in parent_steps))


async def _wake_parent_step(engine: Engine, claim: Claim, state: StepState, is_batch: bool) -> None:
    """Send the parent step of `claim` to a worker again.

    An `AWAITING` step bypasses `advance_session`, which would read all the steps of a large wave
    once for each of its tasks.
    """
    if state is StepState.WAITING:
        await advance_sessions(
            engine, [claim.session_id], partial(mutations.withdraw_child_question, claim=claim)
        )
    elif message := await claims.wake_step(engine.db, claim, is_batch):
        engine.broker.send_outside_chord(claim.session_id, message)
