"""A handoff to a remote agent. Each message is sent once, and the step then polls the task."""

import itertools
import time
from functools import partial

from pydantic import BaseModel

from cortex_worker.agents.context import StepContext
from cortex_worker.agents.tasks.tool_calls import send_at_most_once
from cortex_worker.base.errors import CortexError, Outage, TaskIncomplete
from cortex_worker.models.remote import RemoteMessage, RemoteTaskState
from cortex_worker.models.suspensions import DelegationPending
lazy from cortex_worker.a2a_client.client import RemoteAgentClient

MAX_QUESTIONS = 20
MIN_POLL_SECONDS, MAX_POLL_SECONDS = 0.2, 30


class _Observation(BaseModel):
    standing: RemoteTaskState
    at: float
    resumes: int  # The session's resume count at that time.


class RemoteHandoff:
    def __init__(self, ctx: StepContext, remote: RemoteAgentClient) -> None:
        self._ctx, self._remote, self._name = ctx, remote, remote.name

    async def fetch_answer(self, key: str, request: str) -> tuple[str, float]:
        """Return the remote agent's answer, and the duration in seconds.

        After a failure, only a resume of the session starts another remote task.
        """
        for index in itertools.count():
            first_observation, last_observation = await self._run_remote_task(
                f"{key}/remote/{index}", request
            )
            final_state = last_observation.standing
            if final_state.state == "completed":
                return (
                    final_state.answer or "The remote task completed with no output.",
                    last_observation.at - first_observation.at,
                )
            # If the remote task was cancelled with this session, that is observed only after the
            # resume.
            if (
                self._resume_count
                == (
                    first_observation if final_state.state == "cancelled" else last_observation
                ).resumes
            ):
                break
        message = f"Remote agent '{self._name}' did not complete. {final_state.why}".strip()
        if final_state.answer:
            raise TaskIncomplete(message, f"[Unfinished. {final_state.why}]\n{final_state.answer}")
        raise CortexError(message, code="remote_agent_failed")

    @property
    def _resume_count(self) -> int:
        return self._ctx.claimed_step.state.resumes

    async def _run_remote_task(self, key: str, request: str) -> tuple[_Observation, _Observation]:
        """Run one remote task, relaying its questions. Return its first and last observations."""
        ctx, text, previous_state, send_observations = self._ctx, request, None, []
        for index in itertools.count():
            message_key = f"{key}/{index}"
            message = RemoteMessage(
                ctx.build_stable_id(message_key),
                text,
                ctx.delegation_chain,
                ctx.is_interactive,
                reply_to=previous_state,
            )
            send_observations.append(
                ctx.journal.get_decision(message_key, _Observation)
                or await self._send_message(message_key, message)
            )
            if not (
                stop_observation := ctx.journal.get_decision(f"{message_key}/stop", _Observation)
            ):
                task_state = await self._poll_task(send_observations[-1], previous_state)
                if task_state.question and not (ctx.is_interactive and index < MAX_QUESTIONS):
                    reason = (
                        "The remote agent's question cannot be relayed to a user: "
                        f"{task_state.question.question}"
                    )
                    task_state = RemoteTaskState(state="failed", why=reason)
                stop_observation = await self._record_observation(f"{message_key}/stop", task_state)
            if not (question := (previous_state := stop_observation.standing).question):
                return send_observations[0], stop_observation
            question_fields = question.model_dump(exclude={"clarification_id", "task_id"})
            text = ctx.require_answer(ctx.build_question(message_key, **question_fields))
        raise AssertionError

    async def _send_message(self, key: str, message: RemoteMessage) -> _Observation:
        ctx, remote = self._ctx, self._remote
        if remote.config.send_files and not message.reply_to:
            file_names = await ctx.store.read_input_files()
            message = message._replace(
                files=[await ctx.store.read_file(name) for name in file_names]
            )
        ctx.journal.raise_if_draining()
        await remote.ensure_client()
        if remote.is_cortex:  # Cortex deduplicates messages by id.
            await ctx.store.confirm_claim()
            task_state = await remote.send_message(message)
        else:
            recipient = f"remote agent '{self._name}'"
            task_state = await send_at_most_once(
                ctx, key, recipient, partial(remote.send_message, message)
            )
        return await self._record_observation(key, task_state)

    async def _poll_task(
        self, send_observation: _Observation, answered_state: RemoteTaskState | None
    ) -> RemoteTaskState:
        """Return the task's state if it has ended or has a new question.

        Otherwise suspend the step.
        """

        def has_stopped(task_state: RemoteTaskState) -> bool:
            is_already_answered = answered_state and task_state.question == answered_state.question
            return task_state.state != "working" and not is_already_answered

        task_state, status_message = (
            send_observation.standing,
            f"Waiting for {self._name} in task {send_observation.standing.task_id}.",
        )
        if not has_stopped(task_state):
            try:
                task_state = await self._remote.fetch_task_state(task_state.task_id)
            except Outage as error:  # The remote task may still be running.
                status_message = self._ctx.resources.redact(str(error))
        if has_stopped(task_state):
            return task_state
        elapsed_seconds, timeout_seconds = (
            time.time() - send_observation.at,
            self._remote.config.timeout_seconds,
        )
        if elapsed_seconds >= timeout_seconds:
            reason = (
                f"The remote task timed out after {timeout_seconds:g} s "
                f"(remote_agents.{self._name}.timeout_seconds). {status_message}"
            )
            return RemoteTaskState(state="failed", why=reason)
        raise DelegationPending(
            status_message, min(max(elapsed_seconds / 5, MIN_POLL_SECONDS), MAX_POLL_SECONDS)
        )

    async def _record_observation(self, key: str, task_state: RemoteTaskState) -> _Observation:
        ctx = self._ctx
        if task_state.task_id:
            await ctx.store.track_remote_task(self._name, task_state)
        for index, file in enumerate(task_state.files):
            await ctx.store.save_received_file(file, f"{key}/{index}")
        stored_state = task_state.model_copy(update={"files": []})
        observation = _Observation(
            standing=stored_state, at=time.time(), resumes=self._resume_count
        )
        await ctx.journal.record_decision(key, observation)
        return observation
