"""Hidden content of a file is not sent to a model, and a notice states the omission."""

import io
import re
import zipfile

import docx
import openpyxl
import pytest
from docx.enum.style import WD_STYLE_TYPE
from docx.opc.constants import RELATIONSHIP_TYPE
from docx.opc.packuri import PackURI
from docx.opc.part import Part
from docx.oxml import parse_xml
from docx.oxml.ns import nsdecls

from cortex_worker.base.errors import InvalidRequest
from cortex_worker.formats.batch_items import read_items
from cortex_worker.formats.text_extraction import extract_text
from cortex_worker.models.batches import BatchSubmitOptions, FileOptions
from cortex_worker.models.files import File

XMLNS = nsdecls("w")
TEXT_NOTE = "[Hidden text was left out.]"
COLUMNS_NOTE, ROWS_NOTE = "[Hidden columns were left out.]", "[Hidden rows were left out.]"
ROWS = [["request", "salary", "bonus", "city"], ["Ada", 1, 2, "Oslo"], ["Bob", 3, 4, "Rome"]]


def serialize_document(document):
    document.save(buffer := io.BytesIO())
    return buffer.getvalue()


def build_workbook(pattern="^", replacement="", rows=ROWS):
    """Apply a regular expression to the sheet's XML, to reproduce other programs' output."""
    workbook, output = openpyxl.Workbook(), io.BytesIO()
    for row in rows:
        workbook.active.append(row)
    source = zipfile.ZipFile(io.BytesIO(serialize_document(workbook)))
    with zipfile.ZipFile(output, "w") as target:
        for name in source.namelist():
            xml = source.read(name).decode()
            target.writestr(name, re.sub(pattern, replacement, xml) if "sheet1" in name else xml)
    return output.getvalue()


def build_workbook_with_columns(columns_xml, default_width=9):
    replacement = f'<sheetFormatPr defaultRowHeight="15" defaultColWidth="{default_width}"/>'
    return build_workbook("<sheetFormatPr[^>]*>", f"{replacement}<cols>{columns_xml}</cols>")


def read_lines(name, content):
    return extract_text(File(name=name, content=content)).splitlines()


def read_requests(content, template=None, **options):
    parsed_file = read_items(
        content, "a.xlsx", BatchSubmitOptions(template=template), FileOptions(**options)
    )
    return [item.request for item in parsed_file.items]


@pytest.mark.parametrize(
    ("columns_xml", "default_width"),
    [
        ('<col min="2" max="2" hidden="1"/><col min="3" max="3" hidden="true"/>', 9),
        ('<col min="2" max="3" width="0" customWidth="1"/>', 9),
        (
            '<col min="2" max="3" hidden="1" outlineLevel="1"/><col min="4" collapsed="1"/>',
            9,
        ),
        ('<col min="1" max="1" width="9"/><col min="4" max="4" width="9" hidden="false"/>', 0),
    ],
    ids=["hidden", "zero_width_range", "collapsed_group", "zero_default_width"],
)
def test_hidden_columns_are_omitted(columns_xml, default_width):
    lines = read_lines("a.xlsx", build_workbook_with_columns(columns_xml, default_width))

    assert lines == ["[sheet Sheet]", COLUMNS_NOTE, "request | city", "Ada | Oslo", "Bob | Rome"]


@pytest.mark.parametrize("attributes", ['r="2" hidden="1"', 'r="2" ht="0"', 'hidden="true"'])
def test_hidden_rows_are_omitted(attributes):
    lines = read_lines("a.xlsx", build_workbook('<row r="2"', f"<row {attributes}"))

    assert lines[1:] == [ROWS_NOTE, "request | salary | bonus | city", "Bob | 3 | 4 | Rome"]


@pytest.mark.parametrize("state", ["hidden", "veryHidden"])
def test_hidden_sheets_are_omitted(state):
    workbook = openpyxl.Workbook()
    sheet = workbook.create_sheet("SECRET")
    sheet["A1"], sheet.sheet_state = "SECRET", state

    assert read_lines("a.xlsx", serialize_document(workbook)) == [
        "[Hidden sheets were left out.]",
        "[sheet Sheet]",
    ]


def test_batch_with_a_hidden_row_is_rejected_unless_the_row_is_skipped():
    content = build_workbook('<row r="3"', '<row r="3" hidden="1"', [*ROWS[:2], ["Total", 1]])
    with pytest.raises(InvalidRequest, match=r"a.xlsx:3: the row is hidden"):
        read_requests(content, total_rows="keep")
    assert read_requests(content, total_rows="skip") == ["Ada"]


def test_batch_reads_a_hidden_column_only_if_the_template_names_it():
    content = build_workbook_with_columns('<col min="1" max="2" hidden="1"/>')
    with pytest.raises(InvalidRequest, match="the column 'request' is hidden"):
        read_requests(content)
    assert read_requests(content, "{request}: {salary}") == ["Ada: 1", "Bob: 3"]


def test_word_text_hidden_directly_or_by_a_style_is_omitted():
    document = docx.Document()
    document.styles.add_style("Base", WD_STYLE_TYPE.PARAGRAPH).font.hidden = True
    document.styles.add_style("Child", WD_STYLE_TYPE.PARAGRAPH).base_style = document.styles["Base"]
    document.styles.add_style("Inline", WD_STYLE_TYPE.CHARACTER).font.hidden = True
    paragraph = document.add_paragraph("Visible")
    paragraph.add_run("SECRET").font.hidden = True
    paragraph.add_run("SECRET", "Inline")
    document.add_paragraph("SECRET", "Child").add_run("Override").font.hidden = False

    assert read_lines("a.docx", serialize_document(document)) == [TEXT_NOTE, "Visible", "Override"]


def test_word_rows_and_footnotes_of_hidden_or_deleted_content_are_omitted():
    def build_paragraph(text):
        return f"<w:p><w:r><w:t>{text}</w:t></w:r></w:p>"

    document = docx.Document()
    rows = "".join(
        f"<w:tr><w:trPr><w:{tag}/></w:trPr><w:tc>{build_paragraph('SECRET')}</w:tc></w:tr>"
        for tag in ("del", "hidden")
    )
    references = (
        '<w:del><w:r><w:footnoteReference w:id="0"/></w:r></w:del>'
        '<w:r><w:rPr><w:vanish/></w:rPr><w:footnoteReference w:id="1"/></w:r>'
        '<w:r><w:t>Visible</w:t><w:footnoteReference w:id="2"/></w:r>'
    )
    for xml in (
        f"<w:tbl {XMLNS}>{rows}</w:tbl>",
        f"<w:p {XMLNS}>{references}</w:p>",
    ):
        document.element.body.append(parse_xml(xml))
    notes = "".join(
        f'<w:footnote w:id="{index}">{build_paragraph(text)}</w:footnote>'
        for index, text in enumerate(["SECRET", "SECRET", "Net"])
    )
    notes_xml = f"<w:footnotes {XMLNS}>{notes}</w:footnotes>".encode()
    part = Part(PackURI("/word/footnotes.xml"), "application/xml", notes_xml)
    document.part.relate_to(part, RELATIONSHIP_TYPE.FOOTNOTES)
    lines = read_lines("a.docx", serialize_document(document))

    assert lines == [TEXT_NOTE, "Visible", "[footnote] Net"]


@pytest.mark.parametrize(
    "element",
    [
        "<div hidden><p hidden>SECRET</p></div>",
        '<p style="color: red; DISPLAY : none !important">SECRET</p>',
        '<p style="visibility:hidden">SECRET</p>',
        "<template><p>SECRET</p></template>",
    ],
)
def test_hidden_html_elements_are_omitted(element):
    assert read_lines("a.html", f"<p>A</p>{element}".encode()) == [TEXT_NOTE, "<p>A</p>"]


def test_html_without_hidden_text_is_unchanged():
    source = "<BODY hidden><p hidden=until-found>A</p><div hidden id='S:1'>B</div><i hidden></i>"

    assert read_lines("a.html", source.encode()) == [source]
