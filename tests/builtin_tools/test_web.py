from contextlib import closing

import ddgs
import pytest
from aiohttp import web
from ddgs.engines.duckduckgo import Duckduckgo

from cortex_worker.config import functions
from harness.model import build_task, build_tool_call
from harness.web import WebServer
from tests.conftest import embedded_only

pytestmark = embedded_only
SEARCH_TASK_TYPE = {"capability_hint": "web_search"}
SEARCH_RESULTS_HTML = (
    '<div class="body"><h2>Tides</h2><a href="https://example.com/t">On tides.</a></div>'
)
HIDDEN_TEXT_HTML = "<meta charset=latin-1><p>Café &lt;b&gt;</p><p style='display:none'>SECRET</p>"


@pytest.fixture
def site():
    async def handle_request(request):
        site.requested_paths.append(request.path)
        if request.path == "/away":  # Also on loopback, but not in the allowed network.
            raise web.HTTPFound(f"http://127.0.0.2:{site.port}/page")
        if request.path == "/moved":
            raise web.HTTPFound("/page")
        page = "<meta charset=latin-1><h1>Café</h1><script>hidden()</script><a href='/x'>More</a>"
        body = {"/page": page, "/search": SEARCH_RESULTS_HTML, "/hidden": HIDDEN_TEXT_HTML}.get(
            request.path
        )
        return web.Response(
            body=(body or "").encode("latin-1"),
            content_type="text/html",
            status=200 if body else 404,
        )

    with closing(WebServer(handle_request)) as site:
        site.requested_paths = []
        yield site


async def read_pages(start, model, *urls, **config_overrides):
    model.queue_responses("a", *(build_tool_call("read_page", url=url) for url in urls))
    await (await start(work=SEARCH_TASK_TYPE, **config_overrides)).run_session(
        tasks=[build_task("a")]
    )
    return model.get_calls("a")[-1].results


async def test_hidden_page_text_is_omitted(start_agent, model, site):
    [text] = await read_pages(
        start_agent, model, f"{site.url}/hidden", web={"allowed_networks": ["127.0.0.1/32"]}
    )

    assert text == "[Hidden text was left out.]\nCafé <b>"


async def test_private_address_is_rejected_by_default(start_agent, model, site):
    address_result, hostname_result, file_url_result = await read_pages(
        start_agent, model, f"{site.url}/page", f"http://localhost:{site.port}/", "file:///none"
    )

    assert (
        "not public" in address_result
        and "not public" in hostname_result
        and "must start with" in file_url_result
    )
    assert site.requested_paths == []


async def test_page_is_converted_to_markdown_and_each_redirect_is_checked(start_agent, model, site):
    urls = (f"{site.url}/{path}" for path in ("moved", "away", "none"))
    page, redirect_result, not_found_result = await read_pages(
        start_agent, model, *urls, web={"allowed_networks": ["127.0.0.1/32"]}
    )

    assert (
        page == "# Café\n\n[More](/x)"
        and "not public" in redirect_result
        and "404" in not_found_result
    )


async def test_web_search_uses_ddgs(start_agent, model, site, monkeypatch):
    monkeypatch.setattr(Duckduckgo, "search_url", f"{site.url}/search")
    monkeypatch.setattr(type(ddgs.DDGS()), "_get_engines", lambda *_: [Duckduckgo()])
    monkeypatch.setenv("no_proxy", "*"), monkeypatch.setenv("NO_PROXY", "*")
    model.queue_responses("a", build_tool_call("web_search", query="tides"))
    await (await start_agent(work=SEARCH_TASK_TYPE)).run_session(tasks=[build_task("a")])

    assert "https://example.com/t" in model.get_calls("a")[-1].results[0]


async def test_tool_server_replaces_builtin_search_and_missing_extra_is_reported(
    start_agent, model, monkeypatch
):
    monkeypatch.setattr(functions, "find_spec", lambda _: None)
    agent = await start_agent(
        work=SEARCH_TASK_TYPE, tool_servers={"kit": {"capability_hints": ["web_search"]}}
    )
    await agent.run_session(tasks=[build_task("a")])
    session = await (await start_agent(work=SEARCH_TASK_TYPE)).run_session(tasks=[build_task("b")])

    assert set(model.get_calls("a")[0].tools) == {"read", "send"}
    assert "cortex-worker[web]" in session.error.message
