"""Allows a model call only if the budgets of its session, batch and user are not exhausted."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial
from zlib import crc32

from cortex_worker.base.errors import BUDGET_EXCEEDED, CortexError, Unavailable
from cortex_worker.budgets import queries as budget_queries
from cortex_worker.budgets.queries import BudgetScope
from cortex_worker.db.connection import Database, retry_while_unavailable
from cortex_worker.engine import Engine
from cortex_worker.models.budgets import Amount, Budget
from cortex_worker.models.records import ClaimedStep
from cortex_worker.models.suspensions import StepDeferred

_BUDGET_LOCK_BASE = 0x636F_7262 << 32
_BUDGET_LABELS: dict[BudgetScope, str] = {
    "session_id": "The session's budget",
    "batch_id": "The batch's budget",
    "user_id": "The user's daily budget",
}


@asynccontextmanager
async def reserve_budget(
    engine: Engine,
    claimed_step: ClaimedStep,
    key: str,
    estimate_worst_case: Callable[[bool], Amount],
) -> AsyncIterator[None]:
    """Reserve the call's worst-case cost against each budget until the context exits.

    The caller must journal the reply inside the context. Raise `CortexError` if a budget is spent,
    or `StepDeferred` if calls in flight may spend it.
    """
    configured_budgets = (
        claimed_step.state.budget,
        claimed_step.batch_budget,
        engine.config.budget.per_user_per_day,
    )
    if not any(configured_budgets):
        yield
        return
    budgets = {
        scope: budget
        for scope, budget in zip(_BUDGET_LABELS, configured_budgets, strict=True)
        if budget
    }
    worst_case_amount = estimate_worst_case(any(budget.usd for budget in budgets.values()))
    await retry_while_unavailable(
        partial(_check_and_reserve, engine.db, claimed_step, key, worst_case_amount, budgets)
    )
    try:
        yield
    finally:
        with suppress(Unavailable):  # The reservation also expires with the claim.
            await budget_queries.delete_reservation(engine.db, claimed_step, key)


async def _check_and_reserve(
    db: Database,
    claimed_step: ClaimedStep,
    key: str,
    worst_case_amount: Amount,
    budgets: dict[BudgetScope, Budget],
) -> None:
    scope_ids = {
        "session_id": claimed_step.root_session_id,
        "batch_id": claimed_step.batch_id,
        "user_id": claimed_step.user_id,
    }
    *_, widest_scope = budgets
    error: Exception | None = None
    async with db.transaction(
        lock=_BUDGET_LOCK_BASE + crc32(str(scope_ids[widest_scope]).encode())
    ) as tx:
        for scope, budget in budgets.items():
            reserved, spent = await budget_queries.fetch_reserved_and_spent(tx, scope, claimed_step)
            if limit := budget.find_reached_limit(spent):
                message = f"{_BUDGET_LABELS[scope]} of {limit} is spent."
                error = CortexError(message, code=BUDGET_EXCEEDED)
                break
            if budget.find_reached_limit(spent, reserved):
                error = StepDeferred(
                    f"{_BUDGET_LABELS[scope]} may be spent by calls in flight.", 0.05
                )
        if not error:
            await budget_queries.insert_reservation(tx, claimed_step, key, worst_case_amount)
    if error:
        raise error
