"""Runs an engine in the test's own process."""

from contextlib import aclosing

from cortex_worker.config.settings import Settings
from cortex_worker.maintenance import run_maintenance
from cortex_worker.models.batches import BatchSubmission
from cortex_worker.models.identity import Actor
from cortex_worker.models.sessions import ClarificationAnswer, Submission
from cortex_worker.runtime import Runtime, WorkerOptions
from cortex_worker.schedules.config_sync import store_config_schedules
from cortex_worker.services import Services
from harness.model import build_task
from harness.waiting import wait_until_async

ONE_TASK = [build_task("t")]


class RunningAgent:
    @classmethod
    async def open(cls, stack, config_path, urls, workers):
        self = cls()
        self.stack, self.runtime = stack, Runtime.load(Settings(**urls), config_path)
        self.engine = await stack.enter_async_context(self.runtime.open_engine())
        self.services = Services(self.engine, Actor("tester"))
        if schedules := self.engine.config.schedules:
            await store_config_schedules(self.engine, schedules)
        await stack.enter_async_context(run_maintenance(self.engine, is_serving=True))
        if workers:
            await self.add_worker()
        return self

    async def add_worker(self, **options):
        worker = self.runtime.run_worker(self.engine, WorkerOptions(grace_seconds=0, **options))
        self.worker = await self.stack.enter_async_context(worker)

    async def submit_session(self, request="Report.", tasks=None, **fields):
        plan = {"tasks": tasks} if tasks else None
        submission = Submission(request=request, plan=plan, **fields)
        return (await self.services.sessions.submit(submission)).session_id

    async def wait_for_session(self, session_id):
        session = await self.services.sessions.get(session_id, wait=45)
        assert session.status.finished, session
        return session

    async def run_session(self, *args, **fields):
        return await self.wait_for_session(await self.submit_session(*args, **fields))

    async def resume_session(self, session):
        await self.services.sessions.resume(session.session_id)
        return await self.wait_for_session(session.session_id)

    async def submit_batch(self, count=3, key=None, tasks=ONE_TASK, **fields):
        fields.setdefault(
            "items", [{"request": f"Item {number}."} for number in range(1, count + 1)]
        )
        submission = BatchSubmission(plan=tasks and {"tasks": tasks}, **fields)
        return (await self.services.batches.submit(submission, key)).batch_id

    async def wait_for_batch(self, batch_id, condition=lambda batch: batch.status.finished):
        async def fetch_matching_batch():
            batch = await self.services.batches.get(batch_id)
            return condition(batch) and batch

        return await wait_until_async(fetch_matching_batch, 60)

    async def fetch_batch_results(self, batch_id):
        return [result async for page in self.services.batches.results(batch_id) for result in page]

    async def execute_sql(self, statement):
        async with self.engine.db.transaction() as tx:
            return list(await tx.execute(statement))

    async def fetch_events(self, session_id, after=0):
        async with aclosing(self.services.sessions.events(session_id, after)) as events:
            return [event async for event in events]

    async def wait_for_session_state(self, session_id, condition):
        async def fetch_matching_session():
            session = await self.services.sessions.get(session_id)
            return condition(session) and session

        return await wait_until_async(fetch_matching_session)

    async def wait_for_question(self, session_id):
        return (
            await self.wait_for_session_state(session_id, lambda session: session.clarifications)
        ).clarifications[0]

    async def answer_question(self, session_id, text):
        question = await self.wait_for_question(session_id)
        answer = ClarificationAnswer(clarification_id=question.clarification_id, answer=text)
        await self.services.sessions.answer(session_id, answer)
        return question


def get_task_statuses(session):
    return {task.id: task.status for task in session.tasks}


def get_outcome(session):
    return session.status, session.error and session.error.code
