import json
import logging

import pytest

from cortex_api.http.auth import PUBLIC_PATHS
from cortex_worker.admin import tokens
from cortex_worker.models.identity import SYSTEM_ACTOR
from cortex_worker.telemetry.logs import JsonFormatter
from harness.model import HttpErrorReply, build_task
from tests.api.conftest import ApiClient, build_bearer_headers, get_status_and_error_code
from tests.conftest import embedded_only

TASK_TYPES = [
    {"name": "work"},
    {"name": "sign", "capability_hint": "external", "due_seconds": 0.001},
]
SCHEDULE = {"cron": "0 0 1 1 *", "request": "PRIVATE"}
BODIES_BY_OPERATION = {
    "submit": {"request": "Go.", "user_id": "ana"},
    "submit_batch": {"items": [{"request": "Go."}], "user_id": "ana"},
    "answer": {"clarification_id": "c", "answer": "a"},
    "report_on_task": {"status": "done", "evidence": "Signed."},
    "hatch_ant": {"name": "nightly", "description": "PRIVATE", "user_id": "ana"},
    "stop_ant": {"user_id": "ana"},
    "put_schedule": SCHEDULE,
    "change_schedule": {"cron": "0 0 2 1 *"},
    "apply_delta": {},
    "roll_delta_back": {},
    "put_blueprint": {"lessons": [], "user_id": "ana"},
    "roll_blueprint_back": {"user_id": "ana"},
    "read_markdown": {"text": "Hello."},
    "backfill_schedule": {"start": "2020-01-01T00:00:00Z", "end": "2021-01-01T00:00:00Z"},
}
OPERATOR_PATHS = (
    "/v1/schedules",
    "/v1/cron",
    "/v1/delta",
    "/v1/workers",
    "/v1/scaling",
    "/metrics",
)
MEMORY_PARAMS_BY_PATH = {
    "/v1/memory/search": {"query": "private"},
    "/v1/memory/timeline": {"key": "k"},
    "/v1/memory/changes": {"since": "2020-01-01T00:00:00Z"},
}
PATHS_WITHOUT_USER_DATA = ("/v1/webhook-secret", "/v1/me", "/v1/markdown", "/v1/agents")


@pytest.fixture
async def routes(start_agent, model):
    """Every route in the OpenAPI document, with parameters that refer to Ana's resources."""
    model.set_response("bad", HttpErrorReply(400, "PRIVATE"))
    model.set_response("memory", {"facts": [{"scope": "user", "key": "k", "text": "PRIVATE"}]})
    agent = await start_agent(
        task_types=TASK_TYPES, ant_colony={"enabled": True}, memory={"enabled": True}
    )
    ana_options = {"user_id": "ana", "metadata": {"k": "PRIVATE"}}
    finished_session = await agent.run_session(
        "PRIVATE", [build_task("bad"), build_task("good")], thread_id="chat", **ana_options
    )
    session_id = await agent.submit_session(
        "PRIVATE",
        [build_task("t", type="sign", instruction="PRIVATE")],
        files=[{"name": "a.txt", "content": b"PRIVATE"}],
        **ana_options,
    )
    await agent.wait_for_session_state(session_id, lambda session: session.status == "waiting")
    batch_id = await agent.submit_batch(1, tasks=[build_task("t", type="sign")], **ana_options)
    await agent.services.batches.pause(batch_id)
    path_params = {
        "session_id": session_id,
        "batch_id": batch_id,
        "task_id": "t",
        "name": "nightly",
        "path": "a.txt",
        "type": "work",
        "fact_id": finished_session.memory.captured[0],
    }
    async with ApiClient(agent) as api:
        (await api.post("/v1/ants", json=BODIES_BY_OPERATION["hatch_ant"])).raise_for_status()
        (await api.put("/v1/schedules/nightly", json=SCHEDULE)).raise_for_status()
        all_routes = []
        for path, methods in (await api.get("/openapi.json")).json()["paths"].items():
            reports = ("open", "blocked", "overdue", "failed") if "{report}" in path else [""]
            for method, operation in methods.items():
                options = {"json": BODIES_BY_OPERATION.get(operation["operationId"])}
                if path.endswith(("/upload", "/preview")):
                    options = {"content": "request\nGo.", "params": {"user_id": "ana"}}
                if path.startswith(("/v1/blueprints", "/v1/ants/")) and method == "get":
                    options = {"params": {"user_id": "ana"}}
                if path.startswith("/v1/memory"):
                    options = {"params": {"user_id": "ana"} | MEMORY_PARAMS_BY_PATH.get(path, {})}
                if path == "/v1/cron":
                    options = {"params": {"cron": "0 0 * * *"}}
                all_routes += [
                    (path, method, path.format(**path_params, report=report), options)
                    for report in reports
                ]
        yield api, [route for route in all_routes if route[0] not in PUBLIC_PATHS], path_params


async def test_no_route_reads_or_modifies_another_users_data(routes):
    api, routes, path_params = routes
    bob, ana = await api.create_user_headers("bob"), await api.create_user_headers("ana")
    audit_entries = (await api.get("/v1/ledger")).json()
    for path, method, url, options in routes:
        response = await api.request(method, url, headers=bob, **options)
        if path in PATHS_WITHOUT_USER_DATA:
            assert "ana" not in response.json().values(), path
        elif path.startswith((*OPERATOR_PATHS, "/v1/blueprints", "/v1/ants/", "/v1/memory")) or (
            method == "post" and "{" not in path
        ):
            assert get_status_and_error_code(response) == (403, "forbidden"), path
        elif "_id}" in path:
            missing_url = url.replace(path_params["session_id"], "none").replace(
                path_params["batch_id"], "none"
            )
            missing_response = await api.request(method, missing_url, headers=bob, **options)
            assert (
                get_status_and_error_code(response)
                == get_status_and_error_code(missing_response)
                == (404, "not_found")
            ), path
            resource_id = path_params["session_id" if "sessions" in path else "batch_id"]
            assert response.text.replace(resource_id, "none") == missing_response.text
        else:
            assert '"ana"' not in response.text and "PRIVATE" not in response.text, path
            assert len(response.json()["data"]) == (path == "/v1/ledger"), path  # Bob's own token.
            assert (await api.get(url, headers=ana)).json()["data"], url
            filtered_response = await api.get(url, params={"user_id": "ana"}, headers=bob)
            assert get_status_and_error_code(filtered_response) == (403, "forbidden"), path

    assert (await api.get("/v1/ledger")).json() == audit_entries
    assert len(routes) > 30


@embedded_only
async def test_every_route_requires_a_token_and_read_scope_cannot_write(routes):
    api, routes, _ = routes
    readers = (build_bearer_headers("reader"), await api.create_user_headers("ana", ["read"]))
    for path, method, url, options in routes:
        for headers in (
            build_bearer_headers("wrong"),
            build_bearer_headers("cortex_wrong"),
            {"Authorization": "writer"},
        ):
            response = await api.request(method, url, headers=headers, **options)
            assert get_status_and_error_code(response) == (401, "unauthorized"), path
        is_read_only = (method == "get" and path != "/v1/webhook-secret") or path == "/v1/markdown"
        for headers in () if is_read_only else readers:
            response = await api.request(method, url, headers=headers, **options)
            assert get_status_and_error_code(response) == (403, "forbidden"), path
        if is_read_only and not path.endswith("/events"):
            status = (await api.request(method, url, headers=readers[0], **options)).status_code
            is_missing = path.startswith(("/v1/delta/", "/v1/blueprints/"))
            assert status == (404 if is_missing else 200), path


@embedded_only
async def test_user_cannot_raise_priority_or_budget_or_set_a_principal(start_agent):
    principal = {"principal_id": "system:x", "principal_type": "system"}
    async with ApiClient(await start_agent(workers=0, budget={"tokens": 1000})) as api:
        ana = await api.create_user_headers("ana")

        async def submit_session(headers=ana, **fields):
            return await api.post("/v1/sessions", json={"request": "Go."} | fields, headers=headers)

        for elevated_fields in (
            {"priority": 1},
            {"budget": {"tokens": 1001}},
            {"principal": principal},
        ):
            assert get_status_and_error_code(await submit_session(**elevated_fields)) == (
                403,
                "forbidden",
            )
            assert (await submit_session({}, **elevated_fields)).status_code == 202
        session = (await submit_session(priority=-1, budget={"tokens": 10})).json()
        resume_url = f"/v1/sessions/{session['session_id']}/resume"
        batch = {"items": [{"request": "Go."}], "session_budget": {"tokens": 1001}}

        assert (session["user_id"], session["budget"]["tokens"]) == ("ana", 10)
        assert (
            get_status_and_error_code(
                await api.post(resume_url, json={"budget": {"tokens": 1001}}, headers=ana)
            )[0]
            == 403
        )
        assert (
            get_status_and_error_code(await api.post("/v1/batches", json=batch, headers=ana))[0]
            == 403
        )
        assert (
            await api.get("/v1/workers", headers=await api.create_user_headers("bo", ["admin"]))
        ).is_success
        system_session = (await submit_session(await api.create_user_headers("system:cron"))).json()
        assert system_session["principal"]["principal_type"] == "system"


async def test_token_is_stored_as_a_hash_and_revoked_immediately(api):
    ana, db = await api.create_user_headers("ana"), api.agent.engine.db
    secret = ana["Authorization"].split()[1]
    assert (await api.get("/v1/sessions", headers=ana)).is_success
    assert secret[7:] not in repr(
        [await api.agent.execute_sql(f"SELECT * FROM {table}") for table in ("tokens", "ledger")]
    )
    await tokens.revoke_token(db, SYSTEM_ACTOR, (await tokens.list_tokens(db))[0].id)

    assert get_status_and_error_code(await api.get("/v1/sessions", headers=ana)) == (
        401,
        "unauthorized",
    )


async def test_rate_limit_is_per_token_and_shared_across_api_processes(api):
    limited_headers, unlimited_headers = (
        await api.create_user_headers("ana", requests_per_minute=3),
        await api.create_user_headers("ana"),
    )
    async with ApiClient(api.agent) as second_api:
        responses = [
            await client.get("/v1/sessions", headers=limited_headers)
            for client in (api, second_api) * 2
        ]

    assert [response.status_code for response in responses] == [200, 200, 200, 429]
    assert 1 <= int(responses[-1].headers["Retry-After"]) <= 61
    assert (await api.get("/v1/sessions", headers=unlimited_headers)).is_success


@embedded_only
async def test_each_request_is_logged_as_json_without_its_query(api, caplog):
    caplog.set_level(logging.INFO, "cortex_api.requests")
    await api.get("/v1/health")
    await api.get(
        "/v1/sessions/a%0Ab?thread_id=PRIVATE", headers=await api.create_user_headers("ana")
    )
    [line] = [
        json.loads(JsonFormatter(str).format(record))
        for record in caplog.records
        if record.name == "cortex_api.requests"
    ]

    assert (line["path"], line["user_id"], line["method"]) == ("/v1/sessions/a\nb", "ana", "GET")
    assert (
        line["actor"].startswith("token:") and line["status"] >= 400 and "PRIVATE" not in str(line)
    )
