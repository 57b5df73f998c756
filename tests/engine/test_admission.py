from harness.model import build_task
from harness.waiting import wait_until_async
from harness.web import BlockedResponse


def get_execution_order(model, users_by_session_id):
    return "".join(users_by_session_id[call.session] for call in model.get_calls("task"))


async def test_users_are_admitted_round_robin_within_a_priority(start_agent, model):
    agent = await start_agent(workers=0, agent={"concurrency": {"max_concurrent_sessions": 1}})
    users_by_session_id = {}
    for user, priority in [("a", 0)] * 3 + [("b", 0)] * 2 + [("z", -1), ("u", 5)]:
        users_by_session_id[
            await agent.submit_session(tasks=[build_task("t")], user_id=user, priority=priority)
        ] = user
    assert (await agent.services.fleet.scaling()).demand == 1
    await agent.add_worker()
    for session_id in users_by_session_id:
        await agent.wait_for_session(session_id)

    assert get_execution_order(model, users_by_session_id) == "uababaz"
    assert (await agent.services.fleet.scaling()).demand == 0


async def test_user_at_the_session_limit_queues_without_blocking_other_users(start_agent, model):
    hold = model.set_response("task", BlockedResponse())
    agent = await start_agent(agent={"concurrency": {"max_concurrent_sessions_per_user": 2}})
    users_by_session_id = {
        await agent.submit_session(tasks=[build_task("t")], user_id=user): user for user in "aaaab"
    }
    await wait_until_async(lambda: hold.blocked_count == 3)

    assert sorted(get_execution_order(model, users_by_session_id)) == ["a", "a", "b"]
    assert (await agent.services.fleet.scaling()).demand == 3
    hold.release()
    assert {
        (await agent.wait_for_session(session_id)).status for session_id in users_by_session_id
    } == {"completed"}


async def test_the_backlog_stays_in_the_database_and_counts_as_demand(start_agent, model):
    hold = model.set_response("task", BlockedResponse())
    agent = await start_agent(workers=0)
    session_ids = [await agent.submit_session(tasks=[build_task("t")]) for _ in range(6)]
    await agent.services.sessions.cancel(session_ids.pop())
    await agent.add_worker(concurrency=2)
    await wait_until_async(lambda: hold.blocked_count == 2)

    statuses = [
        (await agent.services.sessions.get(session_id)).status for session_id in session_ids
    ]
    assert statuses == ["running"] * 2 + ["queued"] * 3
    assert (await agent.services.fleet.scaling()).demand == 5
    assert [worker.running for worker in (await agent.services.fleet.workers()).data] == [2]
    hold.release()
    assert {(await agent.wait_for_session(session_id)).status for session_id in session_ids} == {
        "completed"
    }


async def test_a_task_waits_for_a_worker_of_its_queue(start_agent, model):
    agent = await start_agent(workers=0, work={"queue": "gpu"})
    await agent.add_worker(queues=["default"])
    session_id = await agent.submit_session(tasks=[build_task("a"), build_task("b")])

    async def has_gpu_demand():
        return (await agent.services.fleet.scaling("gpu")).demand == 2

    await wait_until_async(has_gpu_demand)
    assert ((await agent.services.fleet.scaling("default")).demand, model.calls) == (0, [])
    assert (await agent.services.sessions.cancel(session_id)).task_completion.cancelled_tasks == 2
