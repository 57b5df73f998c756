"""The batch service: submits, reads and controls batches on behalf of an actor."""

import asyncio
from collections.abc import AsyncIterator

from cortex_worker.batches import queries as batch_queries
from cortex_worker.batches import reconciler
from cortex_worker.batches import transitions as batch_transitions
from cortex_worker.batches.submit import build_session_prototype, submit_batch
from cortex_worker.engine import FLEET, BaseService
from cortex_worker.formats.batch_items import read_items
from cortex_worker.models.batches import (
    PREVIEW_ITEM_COUNT,
    Batch,
    BatchFilter,
    BatchRecord,
    BatchSubmission,
    ItemFilter,
    Preview,
    Result,
    ResumedBatch,
    Upload,
    describe_skipped_items,
    render_items,
)
from cortex_worker.models.budgets import Budget
from cortex_worker.models.common import Page, build_view
from cortex_worker.models.resources import BatchesResource
from cortex_worker.models.schedules import SubmissionOrigin
from cortex_worker.models.sessions import Resumption
from cortex_worker.sessions.queries import workers
from cortex_worker.sessions.submit import validate_budgets


class BatchService(BaseService, BatchesResource):
    async def submit(
        self, submission: BatchSubmission, idempotency_key: str | None = None
    ) -> Batch:
        options = submission.order
        rendered_items, fingerprint = await asyncio.to_thread(
            lambda: (render_items(submission.items, options), submission.fingerprint)
        )
        origin = SubmissionOrigin(idempotency_key, fingerprint)
        return await self._fetch_view(
            await submit_batch(self._engine, self._actor, options, rendered_items, origin)
        )

    async def upload(self, content: bytes, upload: Upload, idempotency_key: str | None) -> Batch:
        options = upload.order
        parsed_file = await asyncio.to_thread(read_items, content, "file", options, upload)
        return await self.submit(
            BatchSubmission(**dict(options), items=parsed_file.items), idempotency_key
        )

    async def preview(self, content: bytes, upload: Upload) -> Preview:
        build_session_prototype(self._engine, self._actor, options := upload.order)
        rendered_items, _, guessed_encoding = await asyncio.to_thread(
            read_items, content, "file", options, upload
        )
        return Preview(
            total=len(rendered_items),
            items=rendered_items[:PREVIEW_ITEM_COUNT],
            guessed_encoding=guessed_encoding,
        )

    async def require_batch(self, batch_id: str) -> BatchRecord:
        batch = await batch_queries.fetch_batch(self._db, batch_id)
        self._actor.require_owner(batch.user_id, f"batch {batch_id}")
        return batch

    async def get(self, batch_id: str) -> Batch:
        return await self._fetch_view(await self.require_batch(batch_id))

    async def find(self, filters: BatchFilter) -> Page[Batch]:
        return await batch_queries.find_batches(self._db, self._scope_filters(filters))

    async def results(self, batch_id: str) -> AsyncIterator[list[Result]]:
        await self.require_batch(batch_id)
        async for results in batch_queries.stream_results(self._db, batch_id):
            yield results

    async def items(self, batch_id: str, filters: ItemFilter) -> Page[Result]:
        await self.require_batch(batch_id)
        return await batch_queries.find_items(self._db, batch_id, filters)

    async def pause(self, batch_id: str) -> Batch:
        return await self._fetch_view(
            await self._change_batch(batch_id, "pause", batch_transitions.pause_batch)
        )

    async def resume(self, batch_id: str, resumption: Resumption = Resumption()) -> ResumedBatch:
        batch = await self._resume_with_budget(
            batch_id, "resume", batch_transitions.resume_batch, resumption.budget
        )
        return await self._build_resumed_view(batch)

    async def retry(
        self,
        batch_id: str,
        resumption: Resumption = Resumption(),
        *,
        include_unknown_outcomes: bool = False,
    ) -> ResumedBatch:
        batch = await self._resume_with_budget(
            batch_id, "retry", batch_transitions.retry_batch, resumption.budget
        )
        if include_unknown_outcomes:
            await reconciler.retry_unknown_outcomes(self._engine, self._actor, batch)
        return await self._build_resumed_view(batch)

    async def cancel(self, batch_id: str) -> Batch:
        """Cancel running items now.

        Maintenance cancels the rest, or this call if the owner is not running.
        """
        owner = (await self._change_batch(batch_id, "cancel", batch_transitions.cancel_batch)).owner
        has_no_maintenance = (
            owner != FLEET and await workers.fetch_last_heartbeat_time(self._db, owner) is None
        )
        while await reconciler.reconcile_batch(self._engine, batch_id) and has_no_maintenance:
            pass
        return await self.get(batch_id)

    async def _resume_with_budget(
        self, batch_id: str, action: str, transition: reconciler.BatchTransition, budget: Budget
    ) -> BatchRecord:
        validate_budgets(self._engine, self._actor, Budget(), budget)

        def apply_transition_and_budget(batch: BatchRecord, now: float) -> None:
            transition(batch, now)
            batch.budget = budget.with_defaults(batch.budget)

        return await self._change_batch(batch_id, action, apply_transition_and_budget)

    async def _build_resumed_view(self, batch: BatchRecord) -> ResumedBatch:
        session_ids = list(await batch_queries.find_unknown_outcomes(self._db, batch))
        instruction = "call `retry` with `include_unknown_outcomes` set to true."
        return build_view(
            ResumedBatch,
            await self._fetch_view(batch),
            skipped_count=len(session_ids),
            skipped_session_ids=session_ids,
            warning=describe_skipped_items(len(session_ids), instruction) if session_ids else None,
        )

    async def _change_batch(
        self, batch_id: str, action: str, transition: reconciler.BatchTransition
    ) -> BatchRecord:
        await self.require_batch(batch_id)
        return await reconciler.change_batch(
            self._engine, self._actor, batch_id, action, transition
        )

    async def _fetch_view(self, batch: BatchRecord) -> Batch:
        return await batch_queries.fetch_batch_view(self._db, batch)
