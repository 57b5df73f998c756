"""Checks docs/limits.md against the code's constants, and with boundary requests where cheap."""

import asyncio
import io
import pkgutil
import re
import zipfile
from contextlib import closing
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
from starlette.responses import Response

from cortex_api.cli.server import open_listener, serve_http
from cortex_api.http.header_limits import MAX_HEADER_BYTES, MAX_URL_BYTES
from cortex_worker.base.errors import CortexError
from cortex_worker.base.text import MAX_OUTPUT_CHARS
from cortex_worker.formats.document_writer import build_document
from cortex_worker.llm.reply_builder import ReplyBuilder
from harness.model import build_task
from tests.api.conftest import ApiClient
from tests.conftest import embedded_only

LIMITS_PAGE = Path(__file__).parents[2] / "docs/limits.md"
UNIT_MULTIPLIERS = {"": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30, "MB": 10**6}
JSON_HEADERS = {"Content-Type": "application/json"}


def read_documented_limits(row_prefix):
    """Return the numbers in the only row whose first cell starts with `row_prefix`."""
    lines = LIMITS_PAGE.read_text().splitlines()
    [row] = (line for line in lines if line.startswith(f"| {row_prefix}"))
    matches = re.findall(r"(\d+(?:,\d{3})*) ?([KMG]iB|MB|)", row.split("|")[2])
    return [int(number.replace(",", "")) * UNIT_MULTIPLIERS[unit] for number, unit in matches]


# Maps a row prefix to a module and its constants. Modules are relative to `cortex_worker`, unless
# they start with `cortex_api`.
CONSTANTS_BY_ROW = {
    "Files in a request": "models.files MAX_FILES",
    "Total size of": "models.files MAX_INPUT_MB",
    "Uncompressed size": (
        "formats.archives MAX_UNPACKED_BYTES RATIO_EXEMPT_BYTES MAX_COMPRESSION_RATIO"
    ),
    "File that a task": "models.files MAX_OUTPUT_FILE_BYTES",
    "Cell of a workbook": "formats.table_writer MAX_CELL_CHARS",
    "Acceptance criteria": "agents.planning.planner MAX_CRITERIA",
    "Task output": "base.text MAX_OUTPUT_CHARS",
    "Rounds of questions": "agents.tasks.tool_calls MAX_INPUT_ROUNDS",
    "Fetched web page": "http_client.client MAX_PAGE_BYTES",
    "Sandbox output": "builtin_tools.sandbox MAX_STDERR_BYTES",
    "Sandbox processes": "builtin_tools.sandbox MAX_PROCESSES",
    "Agents in a team": "config.team MAX_AGENTS",
    "Depth of handoffs": "worker.child_sessions MAX_HANDOFF_DEPTH",
    "Reply of a remote agent": "a2a_client.client MAX_REPLY_BYTES",
    "Questions from a remote agent": "agents.tasks.remote_handoff MAX_QUESTIONS",
    "Tools of an ant": "models.teams MAX_TOOLS",
    "Description of an ant": "models.teams MAX_DESCRIPTION_CHARS",
    "Learned task types": "models.learning MAX_APPLIED_TYPES",
    "Tools of a learned": "models.learning MAX_TOOLS",
    "Lessons in a blueprint": "models.learning MAX_LESSONS",
    "Lesson |": "models.learning MAX_LESSON_CHARS",
    "Stored versions": "models.learning MAX_STORED_VERSIONS",
    "Facts captured": "models.memory MAX_CAPTURED_FACTS",
    "Remembered fact": "models.memory MAX_FACT_CHARS",
    "Key or entity": "models.memory MAX_NAME_CHARS",
    "Items in a batch": "models.batches MAX_ITEMS",
    "Batch file or body": "models.batches MAX_BATCH_BYTES",
    "A batch's `plan`": "models.batches MAX_COPIED_BYTES",
    "Line of CSV": "formats.text MAX_LINE_CHARS",
    "Rows in a workbook": "formats.workbook MAX_ROWS",
    "Header of a workbook": "formats.workbook MAX_COLUMNS",
    "Cases in an evaluation": "evaluation.cases MAX_CASES",
    "Facts in an evaluation": "evaluation.cases MAX_FACTS",
    "Fact in an evaluation": "evaluation.cases MAX_FACT_CHARS",
    "Schedules": "models.schedules MAX_SCHEDULES",
    "Request URL": "cortex_api.http.header_limits MAX_URL_BYTES",
    "Request line and headers": "cortex_api.http.header_limits MAX_HEADER_BYTES",
    "Wrong passwords": "admin.tokens MAX_FAILED_LOGINS_PER_MINUTE",
    "`cortex.yaml`": "config.yaml_file MAX_BYTES MAX_VALUES",
    "`.env`": "config.settings MAX_ENV_FILE_CHARS",
    "Files of one skill": "config.skills MAX_FILES MAX_BYTES",
    "Line of an import": "cortex_api.cli.files MAX_LINE_CHARS",
    "Secret in the config editor": "cortex_api.editor.app MAX_SECRET_CHARS",
    "Service token": "config.settings MIN_TOKEN_LENGTH",
    "Earlier turns": "agents.prompting MAX_THREAD_TURNS",
    "Options of": "agents.planning.planner MAX_OPTIONS",
    "Error message": "worker.step_runner MAX_MESSAGE_CHARS",
    "Tool result over AG-UI": "cortex_api.protocols.ag_ui.run MAX_RESULT_BYTES",
    "Files that A2A": "cortex_api.protocols.a2a.handler MAX_INLINE_BYTES",
}


@pytest.mark.parametrize("row_prefix", CONSTANTS_BY_ROW)
def test_documented_limit_matches_its_constant(row_prefix):
    module, *names = CONSTANTS_BY_ROW[row_prefix].split()
    module = module if module.startswith("cortex_api") else f"cortex_worker.{module}"

    values = {pkgutil.resolve_name(f"{module}:{name}") for name in names}

    assert values <= set(read_documented_limits(row_prefix))


# Each request builder returns the keyword arguments of `Api.request`.
def build_post(path, **options):
    return {"method": "POST", "url": f"/v1/{path}", **options}


def build_get(path, **params):
    return {"method": "GET", "url": f"/v1/{path}", "params": params}


def build_submission(**fields):
    return build_post("sessions", json={"request": "Go."} | fields)


def build_preview(content, **params):
    return build_post("batches/preview", content=content, params=params)


def build_file_submission(*file_names):
    return build_submission(files=[{"name": name, "content": ""} for name in file_names])


def build_delegated_submission(chain_length):
    principal = {"principal_id": "a", "principal_type": "user"}
    return build_submission(principal=principal | {"delegation_chain": ["a"] * chain_length})


def build_blueprint_update(*lessons):
    return {"method": "PUT", "url": "/v1/blueprints/work", "json": {"lessons": lessons}}


async def stream_body(body):
    yield body


def build_padded_post(byte_count, wrap_body=bytes):
    body = b'{"text": ""}'.ljust(byte_count)
    return build_post("markdown", content=wrap_body(body), headers=JSON_HEADERS)


def build_activity_query(interval_count):
    since = datetime.now(UTC) - timedelta(minutes=interval_count - 0.5)
    return build_get("activity", step=60, since=since.isoformat())


# A row prefix, and a function that builds a request of size `n` for that row's limit.
BOUNDARY_CASES = [
    ("Request, ", lambda n: build_submission(request="é" * n)),
    (
        "Request, ",
        lambda n: build_submission(plan={"tasks": [build_task("a", instruction="x" * n)]}),
    ),
    ("Request, ", lambda n: build_preview("a\n" + "x" * (n - 999_000), template="{a}" * 1000)),
    ("`metadata`", lambda n: build_submission(metadata={"k": "x" * (n - len('{"k": ""}'))})),
    ("User id", lambda n: build_submission(user_id="u" * n)),
    ("User id", lambda n: build_submission(thread_id="t" * n)),
    ("User id", lambda n: build_preview(f"custom_id,request\n{'i' * n},Go.")),
    ("Delegation chain", build_delegated_submission),
    ("Files in a request", lambda n: build_file_submission(*(f"{i}.txt" for i in range(n)))),
    ("File name", lambda n: build_file_submission(".txt".rjust(n, "x"))),
    ("Lessons in a blueprint", lambda n: build_blueprint_update(*map(str, range(n)))),
    ("Lesson |", lambda n: build_blueprint_update("x" * n)),
    ("Line of CSV", lambda n: build_preview('{"request": "Go."}'.ljust(n))),
    ("Cron expression", lambda n: build_get("cron", cron="* * * * *".ljust(n))),
    ("Due times", lambda n: build_get("cron", cron="* * * * *", count=n)),
    ("Request body", build_padded_post),
    ("Request body", lambda n: build_padded_post(n, stream_body)),
    ("Items in a page", lambda n: build_get("sessions", limit=n)),
    ("Groups in", lambda n: build_get("stats", limit=n)),
    ("Label filters", lambda n: build_get("reports/summary", label=["a=b"] * n)),
    ("Label filter |", lambda n: build_get("reports/summary", label="a=".ljust(n, "b"))),
    ("Intervals in", build_activity_query),
    ("Markdown that", lambda n: build_post("markdown", json={"text": "x" * n})),
]


@pytest.fixture
async def api(start_agent):
    async with ApiClient(await start_agent(workers=0, blueprint={"enabled": True})) as client:
        yield client


@embedded_only
async def test_input_at_a_limit_is_accepted_and_larger_input_reports_the_limit(api):
    for row_prefix, build_request in BOUNDARY_CASES:
        limit = read_documented_limits(row_prefix)[0]

        at_limit = await api.request(**build_request(limit))
        over_limit = await api.request(**build_request(limit + 1))

        assert at_limit.is_success, (row_prefix, at_limit.text)
        assert over_limit.is_client_error, (row_prefix, over_limit.text)
        assert str(limit) in over_limit.text.replace(",", ""), (row_prefix, over_limit.text)


def build_workbook(rows_xml):
    """Return an xlsx file with `rows_xml` appended to its sheet data."""
    source = zipfile.ZipFile(io.BytesIO(build_document("a.xlsx", "request").content))
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name in source.namelist():
            content = source.read(name).replace(b"</sheetData>", rows_xml + b"</sheetData>")
            archive.writestr(name, content)
    return buffer.getvalue()


@embedded_only
async def test_small_input_that_expands_is_rejected_with_a_short_error(api):
    batch = {"items": [{"request": "Go."}] * 70_000, "metadata": {"k": "x" * 65_000}}
    for request, expected_message in [
        (build_preview(build_workbook(b" " * 2**24)), "100 times its size"),
        (build_preview(build_workbook(b'<row r="9999999999"/>')), "1,048,576 rows"),
        (build_post("batches", json=batch), "4,294,967,296 bytes"),
        (build_post("sessions", content="[" * 100_000, headers=JSON_HEADERS), "nested too deeply"),
        (build_submission(plan={"tasks": [{"id": "a"}] * 1000}), 'tasks.0.type: Field required"'),
        (build_submission(**{"k" * 100_000: 1}), "not permitted"),
    ]:
        response = await api.request(**request)

        assert response.is_client_error
        assert expected_message in response.text
        assert len(response.text) < 300


@embedded_only
async def test_schedule_count_and_summary_group_count_are_limited(api, monkeypatch):
    monkeypatch.setattr("cortex_worker.schedules.definitions.MAX_SCHEDULES", 2)
    monkeypatch.setattr("cortex_worker.admin.reports.MAX_GROUPS", 2)
    schedule = {"cron": "0 0 29 2 *", "request": "Go."}
    schedule_responses, summary_responses = [], []
    for name in "abbc":
        schedule_responses.append(await api.put(f"/v1/schedules/{name}", json=schedule))
        await api.agent.submit_session(metadata={"team": name})
        summary_responses.append(await api.get("/v1/reports/summary?by=team"))

    for *within_limit, over_limit in (schedule_responses, summary_responses):
        assert all(response.is_success for response in within_limit)
        assert "limit of 2 " in over_limit.text


def test_streamed_reply_over_the_output_limit_raises():
    reply_builder = ReplyBuilder(None)
    chunk = {"choices": [{"delta": {"content": "x" * 1_000_000}}]}
    for _ in range(MAX_OUTPUT_CHARS // 1_000_000):
        reply_builder.add_chunk(chunk)

    with pytest.raises(CortexError, match="64,000,000"):
        reply_builder.add_chunk(chunk)


async def test_url_and_header_sizes_are_limited_before_authentication(monkeypatch):
    async def send_request(request_head):
        reader, writer = await asyncio.open_connection(*listener.getsockname())
        with closing(writer):
            writer.write(request_head.encode())
            return (await reader.read()).decode().replace(",", "")

    monkeypatch.setattr("cortex_api.cli.server.freeze_gc", lambda: None)
    url, suffix = "/".ljust(MAX_URL_BYTES, "a"), " HTTP/1.0\r\nX: "
    largest_head = f"GET {url}{suffix}".ljust(MAX_HEADER_BYTES - 4, "a") + "\r\n\r\n"
    with open_listener("127.0.0.1", 0) as listener:
        stop_event = asyncio.Event()
        server = asyncio.create_task(serve_http(Response("Served."), listener, stop_event, "API"))
        at_limit = await send_request(largest_head)
        over_url_limit = await send_request(f"GET {url}a{suffix}a\r\n\r\n")
        over_head_limit = await send_request(f"GET /{suffix}".ljust(MAX_HEADER_BYTES + 1, "a"))
        stop_event.set()
        await server

    assert at_limit.endswith("Served.")
    assert str(MAX_URL_BYTES) in over_url_limit
    assert str(MAX_HEADER_BYTES) in over_head_limit
