import asyncio
import json
import re
from contextlib import closing
from pathlib import Path

import yaml
from aiohttp import web
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from prometheus_client.parser import text_string_to_metric_families

from cortex_worker.models.schedules import ScheduleSpec
from harness.chart import CHART_DIRECTORY
from harness.fleet import run_cortex, write_config
from harness.model import HttpErrorReply, build_task
from harness.servers import execute_sql, find_unused_port
from harness.waiting import wait_until, wait_until_async
from harness.web import WebServer
from tests.deploy.conftest import ROOT, is_url_healthy, run_program

RULES_PATH = CHART_DIRECTORY / "files/rules.yaml"
ALERTS = yaml.safe_load(RULES_PATH.read_text())["groups"][0]["rules"]
PANELS = json.loads((CHART_DIRECTORY / "files/dashboard.json").read_text())["panels"]
QUERIES = [target["expr"] for panel in PANELS for target in panel["targets"]]


async def test_metrics_have_expected_values_and_cover_the_dashboard_and_alerts(
    start_agent, model, tools
):
    tools.set_response("read", {"content": [], "isError": True})
    model.set_response("bad", HttpErrorReply(400))
    agent = await start_agent(llm_access={"default": {"prices": {"input": 1000, "output": 1000}}})
    await agent.run_session(
        tasks=[build_task("a", instruction="Call read."), build_task("bad")], user_id="PRIVATE"
    )
    for name in ("good", "bad"):
        spec = ScheduleSpec(cron="0 0 1 1 *", request="Go.", plan={"tasks": [build_task(name)]})
        await agent.services.schedules.put(name, spec)
        await agent.wait_for_session((await agent.services.schedules.trigger(name)).session_id)
    await agent.worker.drain(0, asyncio.Event())
    await agent.submit_batch(7)

    async def scrape_metrics():
        text = (await agent.services.fleet.metrics()).decode()
        samples = (
            sample for family in text_string_to_metric_families(text) for sample in family.samples
        )
        metric_values = {
            (sample.name.removeprefix("cortex_"), *sample.labels.values()): sample.value
            for sample in samples
        }
        return metric_values["sessions_finished_total", "failed"] and (text, metric_values)

    text, metric_values = await wait_until_async(scrape_metrics)
    expected = {
        ("demand", "default"): 7,
        ("workers", "default"): 0,
        ("sessions", "queued"): 7,
        ("batches", "running"): 1,
        ("sessions_finished_total", "partial"): 1,
        ("steps_total", "failed", "work"): 2,
        ("step_seconds_count", "work"): 4,
        ("tokens_total", "input", "local/stand-in"): 7 * 70,
        ("tool_calls_total", "error", "kit"): 1,
        ("schedule_last_run_failed", "bad"): 1,
        ("schedule_last_run_failed", "good"): 0,
        ("schedule_last_success_timestamp_seconds", "bad"): 0,
    }
    assert {key: metric_values.get(key) for key in expected} == expected
    assert metric_values["schedule_last_success_timestamp_seconds", "good"] > 1e9
    assert (
        metric_values["oldest_queued_seconds", "batch_item"]
        > 0
        == metric_values["oldest_queued_seconds", "session"]
    )
    assert (
        round(metric_values["cost_usd_total", "local/stand-in"], 6) == 0.7 and "PRIVATE" not in text
    )
    queried_metric_names = set(
        re.findall(r"cortex_(\w+)", " ".join(QUERIES + [alert["expr"] for alert in ALERTS]))
    )
    assert queried_metric_names <= {name for name, *_ in metric_values}
    documentation = (ROOT / "docs/monitoring.md").read_text()
    assert all(name in documentation for name in re.findall(r"# TYPE (\w+)", text))
    assert run_program("promtool", "check", "metrics", input=text).returncode == 0


def test_promtool_passes_the_rules_and_the_dashboards_queries():
    records = [
        {"record": f"q{index}", "expr": query.replace("$__rate_interval", "1m")}
        for index, query in enumerate(QUERIES)
    ]
    Path("queries.yaml").write_text(yaml.safe_dump({"groups": [{"name": "q", "rules": records}]}))
    series = {"cortex_demand": "5+0x20", "cortex_workers": "1 0+0x20"}
    summary = "The queue gpu has work and no worker."
    expected_alert = {
        "exp_labels": {"queue": "gpu", "severity": "critical"},
        "exp_annotations": {"summary": summary},
    }
    case = {
        "interval": "1m",
        "input_series": [
            {"series": f'{name}{{queue="gpu"}}', "values": values}
            for name, values in series.items()
        ],
        "alert_rule_test": [
            {"alertname": "CortexQueueUnserved", "eval_time": eval_time, "exp_alerts": alerts}
            for eval_time, alerts in (("5m", []), ("15m", [expected_alert]))
        ],
    }
    Path("cases.yaml").write_text(
        yaml.safe_dump({"rule_files": [str(RULES_PATH)], "tests": [case]})
    )
    for arguments in (
        ("check", "rules", RULES_PATH, "queries.yaml"),
        ("test", "rules", "cases.yaml"),
    ):
        result = run_program("promtool", *arguments)
        assert result.returncode == 0, result.stdout + result.stderr
    assert all(alert["alert"] in (ROOT / "docs/monitoring.md").read_text() for alert in ALERTS)


def test_trace_id_propagates_to_spans_and_logs_across_the_fleet(fleet, model):
    spans, trace_id = [], "ab" * 16

    async def collect_spans(request):
        for resource in ExportTraceServiceRequest.FromString(await request.read()).resource_spans:
            spans.extend(span for scope in resource.scope_spans for span in scope.spans)
        return web.Response()

    model.plan = [
        build_task("a", instruction="Call read."),
        build_task("bad", "a", instruction="PRIVATE"),
    ]
    model.set_response("bad", HttpErrorReply(400, "PRIVATE"))
    with closing(WebServer(collect_spans)) as collector:
        fleet.variables |= {
            "OTEL_EXPORTER_OTLP_ENDPOINT": collector.url,
            "OTEL_BSP_SCHEDULE_DELAY": "50",
        }
        fleet.start_api()
        worker = fleet.add_worker()
        body, headers = (
            {"request": "PRIVATE", "user_id": "system:x"},
            {"traceparent": f"00-{trace_id}-{'1' * 16}-01"},
        )
        session_id = fleet.api.post("/sessions", json=body, headers=headers).json()["session_id"]
        fleet.api.post("/batches", json={"items": [{"request": "Go."}] * 2}, headers=headers)
        wait_until(lambda: sum(span.name == "invoke_agent Tester" for span in spans) == 3)
        worker.terminate(), worker.wait(60)
    spans_by_id = {span.span_id: span for span in spans if span.trace_id.hex() == trace_id}

    def build_span_path(span):
        return (
            [*build_span_path(spans_by_id[span.parent_span_id]), span.name]
            if span.parent_span_id in spans_by_id
            else [span.name]
        )

    def get_attributes(span):
        return {
            attribute.key: attribute.value.string_value or attribute.value.int_value
            for attribute in span.attributes
        }

    paths = [" > ".join(build_span_path(span)) for span in spans_by_id.values()]
    path_prefix = "POST /v1/sessions > cortex.submit > "
    assert f"{path_prefix}cortex.execute work > execute_tool read" in paths
    assert (
        sum(
            span_path.startswith(path_prefix) and span_path.endswith("chat stand-in")
            for span_path in paths
        )
        == 6
    )
    calls = [get_attributes(span) for span in spans_by_id.values() if span.name == "chat stand-in"]
    assert {call.get("gen_ai.usage.input_tokens") or call["error.type"] for call in calls} == {
        70,
        "400",
    }
    assert len({span.trace_id for span in spans if span.name == "invoke_agent Tester"}) == 3
    lines = [json.loads(line) for line in worker.log_path.read_text().splitlines()]
    [failure_record] = [
        line for line in lines if line.get("task") == "bad" and line["session_id"] == session_id
    ]
    assert (failure_record["principal"], failure_record["trace_id"]) == ("system:x", trace_id)
    assert "PRIVATE" not in f"{spans}{lines}"


def test_worker_probe_fails_for_a_blocked_event_loop_but_not_for_a_database_outage(
    fleet, tmp_path, model
):
    (tmp_path / "stuck.py").write_text("import time\nasync def block(task):\n    time.sleep(600)\n")
    write_config(tmp_path, model, work={"handler": "stuck:block"})
    fleet.start_api()
    ports = [find_unused_port(), find_unused_port()]
    fleet.add_worker("--probe-port", ports[0])
    fleet.variables["CORTEX_DATABASE_URL"] = (
        f"postgresql://cortex@127.0.0.1:{find_unused_port()}/none"
    )
    fleet.spawn_process("worker", "--probe-port", ports[1])
    blocked_probe_url, disconnected_probe_url = (f"http://127.0.0.1:{port}/" for port in ports)
    wait_until(
        lambda: (
            is_url_healthy(blocked_probe_url)
            and "Waiting" in fleet.processes[-1].log_path.read_text()
        ),
        60,
    )
    fleet.api.submit_session()

    wait_until(lambda: not is_url_healthy(blocked_probe_url, timeout=2))
    assert is_url_healthy(disconnected_probe_url)


def test_doctor_reports_a_fix_for_each_failed_check(
    fleet, tmp_path, model, tools, redis, database_url
):
    def get_failed_checks(**variables):
        result = run_cortex(tmp_path, "doctor", "--json", **fleet.variables | variables)
        failed_checks = {
            check["subject"]: f"{check['detail']} {check['mend']}"
            for check in json.loads(result.stdout)["data"]
            if not check["ok"]
        }
        assert result.returncode == bool(failed_checks)
        return failed_checks

    fleet.add_worker()
    assert get_failed_checks() == {}
    redis.client.config_set("maxmemory-policy", "allkeys-lru")
    unreachable_servers = {"kit": {"url": f"http://127.0.0.1:{find_unused_port()}/mcp"}}
    write_config(tmp_path, model, tools, work={"queue": "gpu"}, tool_servers=unreachable_servers)
    failed_checks = get_failed_checks()
    assert failed_checks.keys() == {"Redis", "queue gpu", "tool server kit"}
    assert "noeviction" in failed_checks["Redis"] and "--queues gpu" in failed_checks["queue gpu"]
    write_config(tmp_path, model, llm_access={"default": {"provider": "anthropic"}})
    execute_sql(database_url, "DELETE FROM alembic_version")
    failed_checks = get_failed_checks(CORTEX_REDIS_URL=f"redis://127.0.0.1:{find_unused_port()}")
    assert (
        "cortex migrate" in failed_checks["database"]
        and "CORTEX_REDIS_URL" in failed_checks["Redis"]
    )
    assert "ANTHROPIC_API_KEY" in failed_checks["keys and code"]
