import base64
import io
from contextlib import closing

import docx
import openpyxl
import pytest
from aiohttp import web
from docx.opc.constants import RELATIONSHIP_TYPE
from docx.opc.packuri import PackURI
from docx.opc.part import Part
from docx.oxml import parse_xml
from docx.oxml.ns import nsdecls

from cortex_worker.base.errors import InvalidRequest
from cortex_worker.formats.document_writer import build_document
from cortex_worker.formats.text_extraction import extract_text
from cortex_worker.models.files import File
from harness.model import HttpErrorReply, build_task, build_tool_call
from harness.web import WebServer
from tests.api.conftest import ApiClient, get_status_and_error_code
from tests.conftest import embedded_only

MARKDOWN = """# Zürich — €5

Some **bold**, `code` and <script>alert(1)</script>, a [link](https://example.com) ![x](none.png).

- First
  1. Inner

| Store | Sales |
|---|---|
| **Oslo** north | 12 |

```
kept
```
"""
XMLNS = nsdecls("w")
PNG = b"\x89PNG\r\n\x1a\nimage"


@pytest.mark.parametrize("extension", ["md", "html", "docx", "pdf"])
@pytest.mark.parametrize("extra_text", ["", "Жилищ"])
def test_document_text_round_trips(extension, extra_text):
    text = extract_text(build_document(f"report.{extension}", MARKDOWN + extra_text))

    assert all(
        fragment in text
        for fragment in (
            "Zürich — €5",
            "bold",
            "Inner",
            "Oslo",
            "12",
            "kept",
            "alert(1)",
            extra_text,
        )
    )
    assert extension != "html" or not ("<script" in text or "<img" in text)


def test_docx_lists_are_numbered_independently():
    text = extract_text(
        build_document("a.docx", "1. Mix\n\n   well\n2. Bake\n\nThen\n\n7. Eat\n8.")
    )
    assert text.splitlines() == ["1.\tMix", "well", "2.\tBake", "Then", "7.\tEat", "8.\t"]


def test_docx_text_includes_tracked_changes_fields_nested_tables_and_footnotes():
    def build_run(text):
        return f"<w:r><w:t>{text}</w:t></w:r>"

    word_document = docx.Document()
    word_document.add_table(1, 1).cell(0, 0).add_table(1, 1).cell(0, 0).text = "Inner"
    for xml in (
        f"<w:p {XMLNS}>{build_run('Pay ')}<w:del>{build_run(1)}</w:del>"
        f"<w:ins>{build_run(2)}</w:ins></w:p>",
        f"<w:sdt {XMLNS}><w:sdtContent><w:p>{build_run('Filled in')}</w:p></w:sdtContent></w:sdt>",
    ):
        word_document.element.body.append(parse_xml(xml))
    notes = (
        f"<w:footnotes {XMLNS}><w:footnote><w:p>{build_run('Net')}</w:p></w:footnote></w:footnotes>"
    )
    part = Part(PackURI("/word/footnotes.xml"), "application/xml", notes.encode())
    word_document.part.relate_to(part, RELATIONSHIP_TYPE.FOOTNOTES)
    word_document.save(file := io.BytesIO())
    text = extract_text(File(name="a.docx", content=file.getvalue()))

    assert [*map(str.strip, text.splitlines())] == ["Inner", "Pay 2", "Filled in", "[footnote] Net"]


def test_extraction_preserves_all_columns_and_line_breaks():
    assert extract_text(build_document("wide.xlsx", "," * 600 + "last")).endswith(" | last")
    assert extract_text(File(name="old.txt", content=b"a\rb\r\nc")) == "a\nb\nc"


def test_unwritable_document_error_names_the_cause():
    for name, content, expected_message in [
        ("a.exe", "x", "must end"),
        ("a.pdf", "漢", "漢"),
        ("a.csv", '"a', "CSV"),
        ("a.xlsx", "x" * 32_768, "32,767"),
    ]:
        with pytest.raises(ValueError, match=expected_message):
            build_document(name, content)


def test_spreadsheet_converts_numbers_and_escapes_formulas():
    table = "=1+1,-5.5,007\n"
    [row] = openpyxl.load_workbook(io.BytesIO(build_document("t.xlsx", table).content)).active.rows

    assert [(cell.value, cell.data_type) for cell in row] == [
        ("=1+1", "s"),
        (-5.5, "n"),
        ("007", "s"),
    ]
    assert extract_text(build_document("t.csv", table)) == '"\'=1+1","-5.5","007"\n'
    assert extract_text(build_document("t.xlsx", table)) == "[sheet Sheet]\n=1+1 | -5.5 | 007"


async def test_input_files_reach_prompts_and_output_files_are_downloadable(start_agent, model):
    model.plan = [build_task("a")]
    model.queue_responses(
        "a",
        build_tool_call("create_document", name="../r.html", content="x"),
        build_tool_call("create_document", name="ré.html", content="# Hi"),
    )
    input_files = [build_document("notes.pdf", "Sales fell."), File(name="shelf.PNG", content=PNG)]
    agent = await start_agent(work={"capability_hint": "document_generation"})
    async with ApiClient(agent) as api:
        body = {"request": "Go.", "files": [file.model_dump(mode="json") for file in input_files]}
        session = await agent.wait_for_session(
            session_id := (await api.post("/v1/sessions", json=body)).json()["session_id"]
        )
        download = await api.get(f"/v1/sessions/{session_id}/files/a/ré.html")
        assert get_status_and_error_code(
            await api.get(f"/v1/sessions/{session_id}/files/none")
        ) == (404, "not_found")
    _, image, text = model.get_calls("a")[0].body["messages"][1]["content"]

    assert (
        "notes.pdf, shelf.PNG" in model.get_calls("planner")[0].text
        and "Sales fell." in text["text"]
    )
    assert image["image_url"]["url"] == f"data:image/png;base64,{base64.b64encode(PNG).decode()}"
    assert [file_info.path for file_info in session.files] == [
        "a/ré.html",
        "notes.pdf",
        "shelf.PNG",
    ]
    assert "<h1>Hi</h1>" in download.text and download.headers["Content-Disposition"].startswith(
        "attachment"
    )
    assert [
        event.path for event in await agent.fetch_events(session_id) if event.type == "file_output"
    ] == ["a/ré.html"]


@embedded_only
async def test_model_without_vision_gets_a_notice_about_images(start_agent, model):
    agent = await start_agent(llm_access={"default": {"vision": False}})
    await agent.run_session(tasks=[build_task("a")], files=[File(name="a.png", content=PNG)])

    assert "cannot see the images" in model.get_calls("a")[0].text


@embedded_only
async def test_invalid_file_is_rejected_and_no_session_is_stored(start_agent):
    agent, text_file = (
        await start_agent(workers=0, file_input={"max_size_mb": 0.01}),
        File(name="a.txt", content=b"x"),
    )
    for files, expected_message in [
        ([File(name="a.txt", content=b"x" * 11_000)], "max_size_mb"),
        ([File(name="a.zip", content=b"x")], "allowed_mime_types"),
        ([text_file, text_file], "two files"),
        *(
            ([File(name=f"a.{extension}", content=b"x")], "cannot be read")
            for extension in ("pdf", "docx", "xlsx")
        ),
    ]:
        with pytest.raises(InvalidRequest, match=expected_message):
            await agent.submit_session(files=files)

    assert await agent.execute_sql("SELECT id FROM sessions") == []


@embedded_only
async def test_image_generation_is_charged_and_not_repeated_on_retry(start_agent, model):
    requests = []

    async def generate_image(request):
        requests.append((request.path, (await request.json())["prompt"]))
        usage = {
            "input_tokens": 5,
            "output_tokens": 95,
            "total_tokens": 100,
            "input_tokens_details": {"image_tokens": 0, "text_tokens": 5},
        }
        return web.json_response(
            {"created": 1, "data": [{"b64_json": base64.b64encode(PNG).decode()}], "usage": usage}
        )

    model.queue_responses(
        "a", build_tool_call("generate_image", name="cat.jpg", prompt="A cat."), HttpErrorReply(503)
    )
    with closing(WebServer(generate_image)) as image_server:
        provider = {
            "provider": "local",
            "model": "gpt-image-1",
            "base_url": f"{image_server.url}/v1",
        }
        llm_access = {"providers": {"paint": provider}, "roles": {"image": "paint"}}
        agent = await start_agent(
            work={"capability_hint": "image_generation"}, llm_access=llm_access
        )
        session = await agent.run_session(tasks=[build_task("a")])

    assert (
        requests == [("/v1/images/generations", "A cat.")]
        and session.token_usage.by_role["image"] == 100
    )
    assert (await agent.services.sessions.file(session.session_id, "a/cat.png")).content == PNG
