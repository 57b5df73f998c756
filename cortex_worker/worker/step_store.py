"""The database reads and writes of one claimed step."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from contextlib import AbstractAsyncContextManager, suppress
from functools import partial
from typing import Concatenate
from zlib import crc32

from cortex_worker.agents.prompting import MAX_THREAD_TURNS, ThreadTurns
from cortex_worker.base.errors import Conflict, CortexError, TooLarge
from cortex_worker.base.ids import build_child_id, generate_id
from cortex_worker.budgets.reservation import reserve_budget
from cortex_worker.config.schema import CortexConfig
from cortex_worker.db.connection import Database, retry_while_unavailable
from cortex_worker.engine import Engine
from cortex_worker.learning import lessons, task_types
from cortex_worker.llm.request import MaxCostEstimator
from cortex_worker.models.audit import AuditEntry
from cortex_worker.models.budgets import Amount, Spend
from cortex_worker.models.calls import UNANSWERED, JournalEntry, JournalNote, Reply
from cortex_worker.models.events import ClarificationEvent, Event, FileOutputEvent
from cortex_worker.models.files import MAX_OUTPUT_FILE_BYTES, File, FileInfo
from cortex_worker.models.identity import Actor
from cortex_worker.models.learning import LearnedType
from cortex_worker.models.plan import ExecutionPlan
from cortex_worker.models.questions import Question
from cortex_worker.models.records import ClaimedStep, Outcome, SessionRecord, Step
from cortex_worker.models.remote import OpenRemoteTask, RemoteTaskState
from cortex_worker.models.states import SessionStatus
from cortex_worker.models.suspensions import SessionMutationRequired
from cortex_worker.models.teams import AntSpec
from cortex_worker.sessions import mutations
from cortex_worker.sessions.advance import advance_session
from cortex_worker.sessions.metrics import record_call_metrics
from cortex_worker.sessions.mutations import SessionMutation, resume_with_parent
from cortex_worker.sessions.queries import children as child_queries
from cortex_worker.sessions.queries import claims, files, journal, outputs, remote_tasks, sessions
from cortex_worker.sessions.queries.claims import ClaimLost
from cortex_worker.teams import queries as ant_queries
from cortex_worker.worker.child_sessions import build_child_session, insert_child_session
from cortex_worker.worker.lease import Lease

ANSWER_POLL_SECONDS = 0.25


def _build_unanswered_entry(spend: Spend) -> Reply:
    return Reply(text="", tool_calls=[], finish_reason=UNANSWERED, spend=spend)


class StepStore:
    """Every method retries, with no timeout, while the database is unavailable.

    A write that needs the claim raises `ClaimLost` if the step was cancelled or claimed again.
    """

    def __init__(
        self,
        engine: Engine,
        claimed_step: ClaimedStep,
        lease: Lease,
        is_worker_draining: Callable[[], bool],
    ) -> None:
        self._engine, self._claimed_step, self._step = engine, claimed_step, claimed_step.step
        self._lease, self._is_worker_draining = lease, is_worker_draining
        self._pending_writes: set[asyncio.Task[None]] = set()
        self._question_lock = asyncio.Lock()
        self._child_insert_lock = asyncio.Lock()
        self._received_file_lock = asyncio.Lock()
        self.answer_wait_seconds = 0.0  # The total time spent in `wait_for_answer`.

    def _run_query[**P, T](
        self,
        query: Callable[Concatenate[Database, P], Awaitable[T]],
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> Awaitable[T]:
        return retry_while_unavailable(partial(query, self._engine.db, *args, **kwargs))

    async def _write_and_publish[**P](
        self,
        write: Callable[Concatenate[Database, P], Awaitable[Event | None]],
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> None:
        self._engine.pubsub.publish([await self._run_query(write, *args, **kwargs)])

    async def _advance_session(self, session_id: str, mutation: SessionMutation) -> None:
        await retry_while_unavailable(partial(advance_session, self._engine, session_id, mutation))

    # The claim.

    def is_worker_draining(self) -> bool:
        return self._is_worker_draining()

    async def confirm_claim(self) -> None:
        """Await this immediately before each call. It never returns if the claim was lost."""
        await self._lease.wait_until_valid()

    async def release_claim(self, outcome: Outcome, paused_seconds: float) -> None:
        await self._write_and_publish(claims.release_step, self._step, outcome, paused_seconds)

    async def release_claim_with_mutation(self, suspension: SessionMutationRequired) -> None:
        mutation = partial(suspension.apply_mutation, claim=self._claimed_step.claim)
        await self._advance_session(self._step.session_id, mutation)

    async def publish_event(self, event: Event) -> None:
        await self._write_and_publish(claims.record_event, self._step, event)

    async def wait_for_answer(self, question: Question, timeout_seconds: float) -> str | None:
        """Ask `question` and keep the claim. Return None on a timeout or a worker drain."""
        step = self._step
        async with self._question_lock:
            event = ClarificationEvent(session_id=step.session_id, **dict(question))
            await self._write_and_publish(claims.set_question, step, question, event)
            expires_at = time.monotonic() + timeout_seconds
            while time.monotonic() < expires_at and not self._is_worker_draining():
                await asyncio.sleep(ANSWER_POLL_SECONDS)
                self.answer_wait_seconds += ANSWER_POLL_SECONDS
                note = (await self.read_journal()).get(question.clarification_id)
                if isinstance(note, JournalNote):
                    return note.text
            notice = step.build_notice("no_answer", "Nobody answered the tool's question in time.")
            await self._write_and_publish(claims.set_question, step, None, notice)
        return None

    # The journal and spending.

    async def read_journal(self) -> dict[str, JournalEntry]:
        return await self._run_query(journal.fetch_entries, self._step)

    async def record_entry(self, key: str, entry: JournalEntry, event: Event | None) -> None:
        """The write completes even if the caller is cancelled, so a paid reply is not lost."""
        record_call_metrics(self._engine, entry, event)
        await self._shield_write(self._write_entry(key, entry, event))

    async def _write_entry(self, key: str, entry: JournalEntry, event: Event | None) -> None:
        step = self._step
        try:
            await self._write_and_publish(
                claims.record_entry, self._claimed_step, key, entry, event
            )
        except ClaimLost:
            # The provider bills this reply too. An earlier attempt of the write may have stored it.
            if isinstance(entry, Reply):
                stored_entry = await self._run_query(
                    journal.fetch_entry, step.session_id, step.name, key
                )
                if stored_entry != entry:
                    await self._write_charge(key, _build_unanswered_entry(entry.spend))
            raise

    async def charge_unanswered(self, key: str, spend: Spend) -> None:
        """Charge a request that has no reply, even if the claim was lost."""
        entry = _build_unanswered_entry(spend)
        record_call_metrics(self._engine, entry, None)
        await self._shield_write(self._write_charge(self._step.journal_prefix + key, entry))

    async def _write_charge(self, call_key: str, entry: Reply) -> None:
        key = f"{call_key}/{UNANSWERED}/{generate_id()}"
        await self._run_query(claims.charge_without_claim, self._claimed_step, key, entry)

    async def _shield_write(self, write: Coroutine[None, None, None]) -> None:
        task = asyncio.create_task(write)
        self._pending_writes.add(task)
        task.add_done_callback(self._pending_writes.discard)
        await asyncio.shield(task)

    async def wait_for_pending_writes(self) -> None:
        """Wait for the entries and charges whose callers were cancelled."""
        await asyncio.gather(*self._pending_writes, return_exceptions=True)

    def reserve_budget(
        self, key: str, worst_case: MaxCostEstimator
    ) -> AbstractAsyncContextManager[None]:
        """Enter this for each model request. `key` is the journal key of the request's call."""
        return reserve_budget(self._engine, self._claimed_step, key, worst_case)

    async def read_spent_amount(self) -> Amount:
        """Return the amount that counts against the root session's budget."""
        root_id = self._claimed_step.root_session_id
        usage = (await self._run_query(journal.fetch_usage, [root_id]))[root_id]
        return Amount(usage.total_tokens, usage.cost_usd or 0)

    # The inputs of the step's handler.

    async def require_ant_not_stopped(self, name: str) -> None:
        await self._run_query(ant_queries.require_active_ant, self._claimed_step.user_id, name)

    async def read_steps(self, names: Sequence[str]) -> list[Step]:
        return await self._run_query(outputs.fetch_named_steps, self._step.session_id, names)

    async def read_all_steps(self) -> list[Step]:
        return await self._run_query(outputs.fetch_all_steps, self._step.session_id)

    async def read_lessons(self) -> str:
        return await self._run_query(lessons.fetch_task_lessons, self._claimed_step)

    async def read_learned_types(self, config: CortexConfig) -> dict[str, LearnedType]:
        return await self._run_query(
            task_types.fetch_offered_types, config, self._claimed_step.settings
        )

    async def read_earlier_turns(self) -> ThreadTurns:
        user_id, thread_id = self._claimed_step.user_id, self._claimed_step.thread_id
        if not thread_id or not self._engine.config.history.enabled:
            return []
        return await self._run_query(
            sessions.fetch_earlier_turns,
            user_id,
            thread_id,
            self._step.session_id,
            MAX_THREAD_TURNS,
        )

    async def read_shared_plan(self) -> ExecutionPlan | None:
        """Return the plan of the batch's template, with this item's values filled in."""
        if not (planning_session_id := self._claimed_step.settings.plan_from):
            return None
        steps = await self._run_query(
            outputs.fetch_named_steps, planning_session_id, [self._step.name]
        )
        if not (steps and steps[0].output):
            return None
        session = await self._run_query(sessions.fetch_record, self._step.session_id)
        return ExecutionPlan.model_validate_json(steps[0].output).fill_template(
            session.fields or {}
        )

    async def read_root_thread_id(self) -> str | None:
        """A child session has no thread of its own."""
        if self._claimed_step.root_id is None:
            return self._claimed_step.thread_id
        return (
            await self._run_query(sessions.fetch_record, self._claimed_step.root_session_id)
        ).thread_id

    # Files.

    async def read_input_files(self) -> dict[str, str | None]:
        """Return the extracted text of each file of the root session's request, by name."""
        if not self._claimed_step.settings.has_files:
            return {}
        return await self._run_query(files.fetch_input_texts, self._claimed_step.root_session_id)

    async def list_files(self) -> list[FileInfo]:
        """Return the root session's input files and all the files of this session."""
        session_id, root_id = self._step.session_id, self._claimed_step.root_session_id
        infos = await self._run_query(files.fetch_infos, [session_id, root_id])
        inherited = [info for info in infos[root_id] if session_id != root_id and not info.task_id]
        return inherited + infos[session_id]

    async def read_file(self, path: str) -> File:
        """`path` is TASK/NAME for a task's output, or NAME for an input file."""
        session_id = self._step.session_id if "/" in path else self._claimed_step.root_session_id
        return await self._run_query(files.fetch_file, session_id, path)

    async def save_file(self, file: File) -> FileInfo:
        if len(file.content) > MAX_OUTPUT_FILE_BYTES:
            raise TooLarge(f"{file.name} is over the limit of {MAX_OUTPUT_FILE_BYTES:,} bytes.")
        info = FileInfo.from_file(file, self._step.name)
        event = FileOutputEvent(session_id=self._step.session_id, **dict(info))
        await self._write_and_publish(claims.save_file, self._step, file, event)
        return info

    async def save_received_file(self, file: File, origin: str) -> None:
        """If a different file has the name of `file`, a checksum of `origin` is prepended."""
        async with self._received_file_lock:
            path = FileInfo.from_file(file, self._step.name).path
            path_exists = any(info.path == path for info in await self.list_files())
            if path_exists and await self.read_file(path) != file:
                file = file.model_copy(update={"name": f"{crc32(origin.encode()):08x}-{file.name}"})
            await self.save_file(file)

    # Child sessions and remote tasks.

    async def open_child(
        self, call_id: str, agent: str | AntSpec, request: str, chain: tuple[str, ...]
    ) -> SessionRecord:
        """Return the child session of `call_id`, after starting or resuming it if necessary."""
        engine, claimed_step = self._engine, self._claimed_step
        session_id = build_child_id(self._step.session_id, call_id)
        child = await self._run_query(sessions.find_session_record, session_id)
        if child is None:
            parent = await self._run_query(sessions.fetch_record, self._step.session_id)
            child = build_child_session(
                engine.config, claimed_step, parent, session_id, agent, request, chain
            )
            await self._insert_child(child, Actor(chain[-1]))
        if child.status is SessionStatus.COMPLETED:
            return child
        mutation = partial(resume_with_parent, parent=claimed_step, owner=engine.owner)
        await self._advance_session(session_id, mutation)
        return await self._run_query(sessions.fetch_record, session_id)

    async def _insert_child(self, child: SessionRecord, actor: Actor) -> None:
        audit_entry = AuditEntry.from_actor(
            actor,
            "session.handoff",
            child.id,
            child.user_id,
            child.principal,
            parent=child.parent_id,
        )
        config = self._engine.config.get_agent_config(self._claimed_step.agent)
        max_children = config.agent.concurrency.max_tasks_per_session
        async with self._child_insert_lock:
            # Without a limit, a handler whose request differs on each replay would never finish.
            if await self._run_query(child_queries.count_children, self._step) >= max_children:
                raise CortexError(
                    f"The task has made {max_children} handoffs, which is the limit "
                    "(max_tasks_per_session). "
                    "A handler must make the same requests on every replay.",
                    code="too_many_handoffs",
                )
            await self._run_query(insert_child_session, child, audit_entry)

    async def read_child_questions(self, session_id: str) -> list[Question]:
        return await self._run_query(child_queries.fetch_open_questions, session_id)

    async def answer_child(self, session_id: str, question: Question, text: str) -> None:
        mutation = partial(
            mutations.answer_question, clarification_id=question.clarification_id, text=text
        )
        with suppress(Conflict):  # The question has expired.
            await self._advance_session(session_id, mutation)

    async def copy_child_files(self, session_id: str) -> None:
        """Save the files of the child session as outputs of this task."""
        for info in (await self._run_query(files.fetch_infos, [session_id]))[session_id]:
            file = await self._run_query(files.fetch_file, session_id, info.path)
            await self.save_received_file(file, f"{session_id}/{info.path}")

    async def track_remote_task(self, remote_agent: str, task: RemoteTaskState) -> None:
        """Needs no claim: a task that started while the step was being cancelled must be found."""
        row = OpenRemoteTask(self._step.session_id, self._step.name, remote_agent, task.task_id)
        await self._run_query(
            remote_tasks.insert_task if task.is_open else remote_tasks.delete_task, row
        )
