import pytest

from cortex_worker.admin.storage import prune_database
from cortex_worker.base.errors import Conflict, InvalidRequest, NotFound
from cortex_worker.models.audit import AuditFilter
from cortex_worker.models.identity import SYSTEM_ACTOR, Actor, Principal
from cortex_worker.models.reports import StatsFilter, SummaryFilter, WorkFilter
from cortex_worker.models.sessions import SessionFilter, TaskReport
from cortex_worker.services import Services
from harness.model import HttpErrorReply, build_task
from harness.waiting import wait_until_async
from tests.conftest import embedded_only
from tests.running_agent import get_outcome, get_task_statuses

SIGN_TASK_TYPE = {"name": "sign", "capability_hint": "external", "owner": "legal"}


async def list_work_items(services, report_name, **filters):
    return (await services.reports.work(report_name, WorkFilter(**filters))).data


async def test_replay_includes_the_principal_and_every_call(start_agent, model):
    principal = Principal.agent("scout", delegated_by=Principal.system("nightly"))
    model.queue_responses("synthesis", HttpErrorReply(400))
    agent = await start_agent()
    session = await agent.run_session(
        tasks=[build_task("a", instruction="Call read.")], principal=principal
    )
    await agent.resume_session(session)
    # Has no effect, so it adds no audit entry.
    await agent.services.sessions.cancel(session.session_id)
    replay_entries = (await agent.services.reports.replay(session.session_id)).data
    audit_entries, calls = (
        [replay_entry.act for replay_entry in replay_entries if replay_entry.act],
        [replay_entry.call for replay_entry in replay_entries if replay_entry.call],
    )

    assert [(audit_entry.action, audit_entry.actor) for audit_entry in audit_entries] == [
        ("session.submit", "tester"),
        ("session.resume", "tester"),
    ]
    assert audit_entries[0].principal.delegation_chain == ("system:nightly",)
    assert [call.kind for call in calls] == ["model", "tool", "model", "model", "model"]
    assert calls[1].arguments == {"key": f"{session.session_id}/a"}


@pytest.mark.parametrize("statement", ["DELETE FROM ledger", "UPDATE ledger SET subject = ''"])
async def test_database_rejects_ledger_updates_and_deletes(start_agent, statement):
    agent = await start_agent(workers=0)
    await agent.submit_session()
    with pytest.raises(Exception, match="append-only"):
        await agent.execute_sql(statement)


async def test_an_external_task_waits_for_its_owners_evidence(start_agent, model):
    sign_task_type = SIGN_TASK_TYPE | {
        "output_schema": {"required": ["by"], "type": "object"},
        "due_seconds": 0.001,
    }
    agent = await start_agent(task_types=[{"name": "work"}, sign_task_type])
    owner_services = Services(agent.engine, Actor("token:1", "legal"))
    tasks = [build_task("a"), build_task("s", "a", type="sign"), build_task("z", "s")]
    session_id = await agent.submit_session(
        tasks=tasks, interaction_mode="rpc", metadata={"deal": "x"}
    )
    await agent.wait_for_session_state(session_id, lambda session: session.status == "waiting")

    async def report_task(**fields):
        return await owner_services.sessions.report(session_id, "s", TaskReport(**fields))

    [work_item] = await list_work_items(owner_services, "overdue")
    assert (work_item.owner, work_item.inputs["deps"], work_item.metadata) == (
        "legal",
        {"a": "a is done."},
        {},
    )
    assert (
        await list_work_items(owner_services, "blocked")
        == await list_work_items(owner_services, "open", label=["deal=x"])
        == []
    )
    await report_task(status="progress", progress=40)
    await report_task(status="blocked", message="No stamp.")
    [work_item] = await list_work_items(agent.services, "blocked", label=["deal=x"])
    assert (work_item.progress, work_item.note) == (40, "No stamp.")
    with pytest.raises(NotFound):
        await owner_services.sessions.get(session_id)
    await report_task(status="done", evidence="{}")
    assert "'by' is a required" in (await agent.wait_for_question(session_id)).note
    await report_task(status="done", evidence='{"by": "legal"}')

    assert get_outcome(await agent.wait_for_session(session_id)) == ("completed", None)
    assert '{"by": "legal"}' in model.get_calls("z")[0].text
    with pytest.raises(Conflict):
        await agent.services.sessions.report(session_id, "s", TaskReport(status="progress"))
    audit_entries = (await agent.services.reports.ledger(AuditFilter(subject=session_id))).data
    assert [
        (audit_entry.principal.principal_id, audit_entry.detail["status"])
        for audit_entry in audit_entries[:3]
    ] == [("legal", status) for status in ("done", "done", "blocked")]


@embedded_only
async def test_failed_or_expired_external_task_fails_the_session(start_agent):
    agent = await start_agent(
        task_types=[SIGN_TASK_TYPE, SIGN_TASK_TYPE | {"name": "quick", "timeout_seconds": 0.1}]
    )
    session_id = await agent.submit_session(
        tasks=[build_task("s", type="sign"), build_task("q", type="quick")]
    )
    await agent.wait_for_session_state(
        session_id, lambda session: get_task_statuses(session) == {"s": "waiting", "q": "timed_out"}
    )
    assert await list_work_items(agent.services, "overdue") == []
    await agent.services.sessions.report(
        session_id, "s", TaskReport(status="failed", message="No.")
    )

    assert get_outcome(await agent.wait_for_session(session_id)) == ("failed", "tasks_failed")


async def test_reports_filter_by_label_and_paginate(start_agent, model):
    model.set_response("bad", HttpErrorReply(400))
    agent = await start_agent()
    for team, task_id in [("x", "good"), ("x", "bad"), ("x", "bad"), (7, "bad"), ("x", "bad")]:
        await agent.run_session(tasks=[build_task(task_id)], metadata={"team": team})
    reports = agent.services.reports
    summary = (await reports.summary(SummaryFilter(by="team"))).data
    first_page = await reports.work("failed", WorkFilter(label=["team=x"], limit=2))
    last_page = await reports.work(
        "failed", WorkFilter(label=["team=x"], cursor=first_page.next_cursor)
    )

    assert [(row.label, row.counts) for row in summary] == [
        ("7", {"failed": 1}),
        ("x", {"completed": 1, "failed": 3}),
    ]
    assert (
        len({work_item.session_id for work_item in first_page.data + last_page.data}) == 3
        and not last_page.next_cursor
    )
    assert await list_work_items(agent.services, "failed", since="2199-01-01T00:00:00Z") == []


async def test_pruning_keeps_unfinished_work_and_usage_statistics(start_agent):
    agent = await start_agent(task_types=[{"name": "work"}, SIGN_TASK_TYPE])
    await agent.run_session(tasks=[build_task("t")])
    await agent.wait_for_batch(await agent.submit_batch(2))
    waiting_session_id = await agent.submit_session(tasks=[build_task("s", type="sign")])
    unfinished_batch_id = await agent.submit_batch(2, tasks=[build_task("s", type="sign")])
    await agent.services.sessions.cancel(
        (await agent.fetch_batch_results(unfinished_batch_id))[0].session_id
    )

    assert await prune_database(agent.engine.db, SYSTEM_ACTOR, 1) == (0, 0)
    assert await prune_database(agent.engine.db, SYSTEM_ACTOR, 0) == (3, 1)
    assert len(
        await agent.fetch_batch_results(unfinished_batch_id)
    ) == 2 and await agent.wait_for_question(waiting_session_id)
    assert await agent.execute_sql("SELECT * FROM journal") == []
    assert (await agent.services.reports.stats(StatsFilter(by=[]))).data[0].calls == 9


@embedded_only
async def test_maintenance_enforces_retention(start_agent):
    await (await start_agent()).run_session()
    agent = await start_agent(workers=0, history={"retention_days": 1e-9})

    async def has_no_sessions():
        return not (await agent.services.sessions.find(SessionFilter())).data

    await wait_until_async(has_no_sessions)


async def test_paginated_stats_equal_the_unpaginated_result(start_agent):
    agent = await start_agent(workers=0)
    for index, user in enumerate(["ana", "Bob", "ána"] * 2):
        await agent.execute_sql(
            "INSERT INTO spending (user_id, day, schedule, batch_id, shard, model, calls, "
            "prompt_tokens, completion_tokens, cost_usd, unpriced) "
            f"VALUES ('{user}', '2027-01-01', '{'s' * (index % 2)}', '', 0, 'm', 1, 1, 1, 0, 0)"
        )
    get_stats = agent.services.reports.stats
    for group_by, expected_group_count in [(["user", "schedule"], 6), (["schedule"], 2)]:
        pages = [await get_stats(StatsFilter(by=group_by, limit=1))]
        while cursor := pages[-1].next_cursor:
            pages.append(await get_stats(StatsFilter(by=group_by, limit=1, cursor=cursor)))

        assert len(pages) == expected_group_count
        assert [page.data[0] for page in pages] == (await get_stats(StatsFilter(by=group_by))).data
    with pytest.raises(InvalidRequest, match="Invalid `cursor`"):
        await get_stats(StatsFilter(cursor=pages[0].next_cursor))
