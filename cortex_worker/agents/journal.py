"""Stores the requests of one model call in the step's journal.

| Key | Entry |
|---|---|
| `KEY` | The reply |
| `KEY/incomplete/PROVIDER/N` | A refused or truncated reply, which another request may replace |
| `KEY/selected` | The key of the incomplete reply that is the result, if none replaced it |
| `KEY/unanswered/ID` | The cost of a request without a reply. A replay never reads it |
"""

from contextlib import AbstractAsyncContextManager

from pydantic import BaseModel

from cortex_worker.agents.store import AgentStore
from cortex_worker.base.errors import CortexError
from cortex_worker.base.text import replace_lone_surrogates
from cortex_worker.llm.request import CallJournal, MaxCostEstimator
from cortex_worker.models.budgets import Spend
from cortex_worker.models.calls import JournalEntry, JournalNote, Reply
from cortex_worker.models.events import Event
from cortex_worker.models.suspensions import WorkerDraining


class Journal:
    def __init__(self, entries: dict[str, JournalEntry], store: AgentStore, prefix: str) -> None:
        """Expose only the entries under `prefix`. A resume restarts a step with a new prefix."""
        self._entries, self._store, self._prefix = entries, store, prefix

    def get(self, key: str) -> JournalEntry | None:
        return self._entries.get(self._prefix + key)

    def raise_if_draining(self) -> None:
        if self._store.is_worker_draining():
            raise WorkerDraining

    async def record_entry(self, key: str, entry: JournalEntry, event: Event | None = None) -> None:
        """Store `entry` durably. The caller must not act on the entry before this returns."""
        await self._store.record_entry(self._prefix + key, entry, event)
        self._entries[self._prefix + key] = entry

    def get_decision[DecisionT: BaseModel](
        self, key: str, model_class: type[DecisionT]
    ) -> DecisionT | None:
        note = self.get(key)
        return model_class.model_validate_json(note.text) if isinstance(note, JournalNote) else None

    async def record_decision(
        self, key: str, decision: BaseModel, event: Event | None = None
    ) -> None:
        """Record a `decision` that a replay could not derive from the preceding calls."""
        await self.record_entry(
            key, JournalNote(kind="decision", text=decision.model_dump_json()), event
        )

    async def raise_once(self, key: str, error: CortexError) -> None:
        """Raise `error` the first time for `key`. On a retry or resume, return normally."""
        if self.get(f"{key}/rejected") is None:
            is_output_error = error.code in ("output_invalid", "output_rejected")
            reason = replace_lone_surrogates(str(error)[:1000]) if is_output_error else None
            note = JournalNote(kind="rejected", text=error.code, reason=reason)
            await self.record_entry(f"{key}/rejected", note)
            raise error


def get_stored_reply(journal: Journal, key: str) -> Reply | None:
    entry = journal.get(key)
    if entry is None and isinstance(selection := journal.get(f"{key}/selected"), JournalNote):
        entry = journal.get(selection.text)
    return entry if isinstance(entry, Reply) else None


class StoredCallJournal(CallJournal):
    def __init__(self, journal: Journal, store: AgentStore, key: str) -> None:
        self._journal, self._store, self._key = journal, store, key
        self._incomplete_replies: dict[str, Reply] = {}

    def reserve_budget(self, worst_case: MaxCostEstimator) -> AbstractAsyncContextManager[None]:
        self._journal.raise_if_draining()
        return self._store.reserve_budget(self._key, worst_case)

    def get_incomplete_reply(self, provider: str) -> Reply | None:
        return self._scan_incomplete_replies(provider)[0]

    async def record_reply(self, provider: str, reply: Reply) -> None:
        key = self._key
        if reply.is_refusal or reply.is_truncated:
            _, key = self._scan_incomplete_replies(provider)
            self._incomplete_replies[key] = reply
        await self._journal.record_entry(key, reply)

    async def charge_unanswered(self, spend: Spend) -> None:
        await self._store.charge_unanswered(self._key, spend)

    async def select_reply(self, reply: Reply) -> None:
        """Make `reply` the result of the call on a replay, without charging it again."""
        for key, incomplete_reply in self._incomplete_replies.items():
            if incomplete_reply is reply:
                await self._journal.record_entry(
                    f"{self._key}/selected", JournalNote(kind="decision", text=key)
                )

    def _scan_incomplete_replies(self, provider: str) -> tuple[Reply | None, str]:
        """Return the latest incomplete reply of `provider`, and the key for its next one."""
        latest_reply, index = None, 0
        while True:
            key = f"{self._key}/incomplete/{provider}/{index}"
            if not isinstance(entry := self._journal.get(key), Reply):
                return latest_reply, key
            latest_reply = self._incomplete_replies[key] = entry
            index += 1
