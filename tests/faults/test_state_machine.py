"""Drives the real store and session transitions with duplicated, dropped and reordered messages."""

import random
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from functools import partial

from cortex_worker.base.errors import Conflict, ErrorInfo
from cortex_worker.models.answer import Answer
from cortex_worker.models.events import NoticeEvent
from cortex_worker.models.identity import SYSTEM_ACTOR
from cortex_worker.models.records import Outcome, WorkerInfo
from cortex_worker.models.states import StepKind, StepState
from cortex_worker.services import Services
from cortex_worker.sessions import mutations
from cortex_worker.sessions.admission import admit_sessions
from cortex_worker.sessions.advance import advance_session
from cortex_worker.sessions.queries import claims, outputs, workers
from cortex_worker.sessions.queries.claims import ClaimLost
from harness.model import build_task
from tests.running_agent import RunningAgent

MAX_PARALLEL_TASKS = 2
FAILURE = ErrorInfo(code="scripted", message="Failed.")


class FleetSimulator:
    """Simulates the broker and the workers, and performs their actions in random order."""

    def __init__(self, engine, seed):
        self.random = random.Random(seed)
        self.engine = replace(engine, broker=self, owner=f"world{seed}")
        self.db, self.services = engine.db, Services(self.engine, SYSTEM_ACTOR)
        self.messages, self.claimed_steps, self.revoked_claims = [], [], set()
        self.completions = Counter()

    def send_dispatch(self, dispatch):
        self.messages += [message.name for message in dispatch.messages]

    async def submit_random_plan(self):
        tasks = []
        for index in range(self.random.randint(1, 7)):
            dependency_ids = [
                earlier_task["id"] for earlier_task in tasks if self.random.random() < 0.25
            ]
            tasks.append(build_task(f"t{index}", *dependency_ids))
        submitter = RunningAgent()
        submitter.services = self.services
        self.session_id = await submitter.submit_session(tasks=tasks)

    async def fetch_steps(self):
        return {step.name: step for step in await outputs.fetch_all_steps(self.db, self.session_id)}

    async def deliver_message(self, should_duplicate=False):
        if not self.messages:
            return
        name = self.random.choice(self.messages)
        if not should_duplicate:
            self.messages.remove(name)
        event = NoticeEvent(session_id=self.session_id, code="claimed", message=name)
        if claimed := await claims.claim_step(self.db, name, "w", True, event):
            steps = await self.fetch_steps()
            assert all(
                steps[dependency].state is StepState.COMPLETED
                for dependency in steps[name].depends_on
            )
            self.claimed_steps.append(claimed[0])

    async def drop_messages(self):
        self.messages = [name for name in self.messages if self.random.random() < 0.5]

    async def finish_step(self, state=StepState.COMPLETED):
        if not self.claimed_steps:
            return
        claimed_step = self.claimed_steps.pop(self.random.randrange(len(self.claimed_steps)))
        step, is_completed = claimed_step.step, state is StepState.COMPLETED
        output = Answer(text="Done.").model_dump_json() if is_completed else None
        error = FAILURE if state is StepState.FAILED else None
        try:
            await claims.release_step(self.db, step, Outcome(state, None, output, error), 0)
        except ClaimLost:
            assert claimed_step.claim in self.revoked_claims
            return
        assert claimed_step.claim not in self.revoked_claims
        self.completions[step.name, step.round] += is_completed
        if step.kind is StepKind.TASK and (
            message := await claims.mark_next_task_sent(self.db, claimed_step)
        ):
            self.messages.append(message.name)

    async def rescue_step(self):
        if self.claimed_steps:
            self.revoked_claims.add(claim := self.random.choice(self.claimed_steps).claim)
            await advance_session(
                self.engine, self.session_id, partial(mutations.rescue_steps, claims={claim})
            )

    async def cancel_session(self):
        self.revoked_claims |= {claimed_step.claim for claimed_step in self.claimed_steps}
        await self.services.sessions.cancel(self.session_id)

    async def resume_session(self):
        with suppress(Conflict):
            await self.services.sessions.resume(self.session_id)

    async def run_chord_callback(self):
        await advance_session(self.engine, self.session_id)

    async def run_maintenance(self):
        await workers.record_heartbeat(
            self.db, WorkerInfo(self.engine.owner, self.engine.owner, ["default"], 9)
        )
        await admit_sessions(self.engine)
        await advance_session(
            self.engine,
            self.session_id,
            partial(mutations.requeue_lost_steps, is_lost=lambda _: True),
        )

    async def check_invariants(self):
        session, steps = (
            await self.services.sessions.get(self.session_id),
            (await self.fetch_steps()).values(),
        )
        active_steps = [step for step in steps if step.state.is_active]
        assert (
            len(active_steps) <= MAX_PARALLEL_TASKS
            and len({step.wave for step in active_steps}) <= 1
        )
        assert max(self.completions.values(), default=0) <= 1
        assert (await self.services.fleet.scaling()).demand == len(active_steps) + (
            session.status == "queued"
        )
        if session.status.finished:
            assert all(step.state.finished for step in steps)
            is_fully_completed = bool(steps) and all(
                step.state is StepState.COMPLETED for step in steps
            )
            assert session.status == "cancelled" or is_fully_completed == (
                session.status == "completed"
            )
        return session

    async def run_simulation(self):
        action_weights = {
            self.deliver_message: 20,
            partial(self.deliver_message, should_duplicate=True): 10,
            self.finish_step: 20,
            partial(self.finish_step, StepState.FAILED): 2,
            partial(self.finish_step, StepState.PENDING): 3,
            self.run_chord_callback: 10,
            self.run_maintenance: 8,
            self.drop_messages: 4,
            self.rescue_step: 4,
            self.cancel_session: 1,
            self.resume_session: 4,
        }
        await self.submit_random_plan()
        for action in self.random.choices(
            list(action_weights), list(action_weights.values()), k=70
        ):
            await action()
            await self.check_invariants()
        for _ in range(60):  # Without faults, the session must finish.
            if (session := await self.check_invariants()).status.finished:
                break
            for action in (
                self.run_maintenance,
                *[self.deliver_message] * 4,
                self.finish_step,
                self.run_chord_callback,
            ):
                await action()
        assert session.status.finished
        events = [event async for event in self.services.sessions.events(self.session_id)]
        assert [event.id for event in events] == list(range(1, session.last_event_id + 1))
        event_counts = Counter(getattr(event, "code", event.type) for event in events)
        assert (
            event_counts["session_end"] == event_counts["resumed"] + 1
            and events[-1].type == "session_end"
        )
        return session.status


async def test_each_session_ends_once_with_the_correct_status_under_message_faults(start_agent):
    agent = await start_agent(
        workers=0, agent={"concurrency": {"max_parallel_tasks": MAX_PARALLEL_TASKS}}
    )
    status_counts = Counter(
        [await FleetSimulator(agent.engine, seed).run_simulation() for seed in range(40)]
    )

    assert status_counts["completed"] > 10 and len(status_counts) > 1
