import csv
import io
import json
from contextlib import suppress
from datetime import date

import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cortex_worker.base.errors import InvalidRequest
from cortex_worker.formats import batch_items
from cortex_worker.formats.batch_results import build_file_stem, serialize_results, write_report
from cortex_worker.models.batches import BatchSubmitOptions, FileOptions, Result

TEMPLATE = "Report on {store} in {Sales Region}."
PLAIN_CSV = 'store,sales_region\nZürich,"North, upper"\n"Two\nlines",007\n'
EXPECTED_REQUESTS = ["Report on Zürich in North, upper.", "Report on Two\nlines in 007."]


def read_requests(content, template=TEMPLATE, **options):
    content = content.encode() if isinstance(content, str) else content
    parsed_file = batch_items.read_items(
        content, "f", BatchSubmitOptions(template=template), FileOptions(**options)
    )
    return [item.request for item in parsed_file.items]


def build_workbook(number_formats=(), **sheets):
    workbook = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = workbook.create_sheet(name)
        for row in rows:
            sheet.append(row)
        for cell, number_format in number_formats:
            sheet[cell].number_format = number_format
    workbook.save(file := io.BytesIO())
    return file.getvalue()


SEMICOLON_CSV = 'Stores;\n;\nSTORE; Sales  Region;\nZürich;North, upper;\n;;\n"Two\nlines";007;\n\n'
ROWS = [
    ["Stores"],
    [],
    [None, "Store", "Sales region"],
    [1, "Zürich", "North, upper"],
    [2, "Two\nlines", 7],
]
FILE_VARIANTS = {
    "plain": PLAIN_CSV,
    "BOM and CRLF": PLAIN_CSV.replace("\n", "\r\n").encode("utf-8-sig"),
    "CR": PLAIN_CSV.replace("\n", "\r"),
    "Windows-1252": PLAIN_CSV.encode("cp1252"),
    "Unicode text": SEMICOLON_CSV.replace(";", "\t").encode("utf-16"),
    "semicolons, a title and empty rows": SEMICOLON_CSV,
    "sep=": f"sep=;\n{SEMICOLON_CSV}",
    "no-break and zero-width spaces": PLAIN_CSV.replace(", ", ",\xa0").replace(
        "sales_", "\u200bsales\xa0"
    ),
    "JSON Lines": '\ufeff{"Store": "Zürich", "sales region": "North, upper"}\r\n\r\n'
    '{"store": "Two\\nlines", "sales_region": "007"}',
    "styled empty cell and unused formula": build_workbook(
        [("C5", "000"), ("E4", "0")], data=[*ROWS[:4], [*ROWS[4], "=1+1"]]
    ),
    "xlsx": build_workbook([("C5", "000")], notes=[["Read me"]], data=ROWS),
}


@pytest.mark.parametrize("variant", FILE_VARIANTS)
def test_every_file_variant_yields_the_same_items(variant):
    assert read_requests(FILE_VARIANTS[variant]) == EXPECTED_REQUESTS


def test_one_column_keeps_its_commas_and_needs_no_template():
    assert read_requests('Request\nCompare a, b; c\n"Quoted, too"\n', None) == [
        "Compare a, b; c",
        "Quoted, too",
    ]
    assert read_requests("request\nЖилищ\n".encode("cp1251"), None, encoding="cp1251") == ["Жилищ"]


def test_header_is_unicode_normalized_and_digit_separators_are_kept():
    assert read_requests("Fa\u0308lle\n48\xa0200\xa0kg\n", "{Fälle}") == ["48\xa0200 kg"]


ROWS_WITH_TOTAL = [
    ["store", "sales"],
    ["Total", "France"],
    ["Bern", 2],
    ["Grand Total:", "€ 1,200.50"],
]


@pytest.mark.parametrize("variant", ["csv", "xlsx"])
def test_total_row_is_rejected_unless_total_rows_is_set(variant):
    csv.writer(text := io.StringIO()).writerows(ROWS_WITH_TOTAL)
    content = text.getvalue() if variant == "csv" else build_workbook(data=ROWS_WITH_TOTAL)

    with pytest.raises(InvalidRequest, match=r"f:4: the row looks like a total.*skip or keep"):
        read_requests(content, "{store}")
    assert read_requests(content, "{store}", total_rows="skip") == ["Total", "Bern"]
    assert read_requests(content, "{store}", total_rows="keep") == ["Total", "Bern", "Grand Total:"]


@pytest.mark.parametrize("encoding", ["zlib", "bz2", "punycode", "unicode_escape", "none"])
def test_non_text_encoding_is_rejected(encoding):
    with pytest.raises(InvalidRequest, match=f"the file cannot be read as {encoding}"):
        read_requests(PLAIN_CSV, encoding=encoding)


def test_cells_are_formatted_as_excel_displays_them():
    rows = [["v"], [date(2027, 3, 14)], [0.125], [3.0], [0.1 + 0.2], [True], [12345678901234]]

    assert read_requests(build_workbook([("A3", "0.0%")], data=rows), "{v}") == [
        *("2027-03-14", "12.5%", "3", "0.3", "TRUE", "12345678901234")
    ]


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        ("", "f: the file has no rows"),
        ("store,sales_region\n", "f: the file has no items"),
        ("\nstore,sales_regoin\na,b", "f:2: there is no column 'sales_region'; did you mean"),
        ("store,Store,sales_region\na,b,c", "f:1: there are two columns"),
        (PLAIN_CSV + "a,b,c\n", "f:5: the row has 3 cells, and the header has 2"),
        (PLAIN_CSV + "a\n", "f:5: the row has 1 cells"),
        (PLAIN_CSV + 'a,"b\nc,d\n', "f:5: invalid CSV quoting"),
        (PLAIN_CSV + "---,---\n", "f:5: the row has only '---' and no data"),
        ("x,store,sales_region\n1,,", "f:2: {store} is empty"),
        (
            "custom_id,store,sales_region\nk,a,b\nk,c,d",
            "f:3: duplicate custom_id 'k' [(]first used at f:2[)]",
        ),
        (f"store,sales_region\n{'x' * 1_000_001},b", "f:2: .*at most 1000000"),
        (
            '{"store": "a", "sales_region": "b"}\n{"store": "a"}',
            "f:2: the row has no 'sales_region'",
        ),
        ('{"store": "a", "sales_region": "b"}\n{"store":', "f:2: each line must be"),
        ('[{"store": "a"}]', "f:1: each line must be one JSON object"),
        (FILE_VARIANTS["xlsx"][:900], "not a valid .xlsx"),
        (build_workbook(a=ROWS, b=ROWS), "several sheets"),
        (build_workbook(a=[*ROWS, [3, "#N/A", "x"]]), "f:6: 'store' shows the error #N/A"),
        (
            build_workbook(a=[*ROWS, [3, "x", "=1+1"]]),
            "f:6: 'sales_region' .*formula with no saved value",
        ),
        (b"\xd0\xcf\x11\xe0", r"\.xls workbook"),
    ],
    ids=lambda value: str(value)[:30] if isinstance(value, str) else "binary",
)
def test_invalid_file_is_rejected_with_the_line_number(content, expected_message):
    with pytest.raises(InvalidRequest, match=expected_message):
        read_requests(content)


def test_file_over_the_item_limit_is_rejected(monkeypatch):
    monkeypatch.setattr(batch_items, "MAX_ITEMS", 2)
    assert len(read_requests(PLAIN_CSV)) == 2
    with pytest.raises(InvalidRequest, match="f:5: the file is over the limit of 2 items"):
        read_requests(f"{PLAIN_CSV}a,b")


CELL_TEXT = (
    st.text(st.characters(codec="utf-8", exclude_characters="\r\0\xa0"), min_size=1)
    .map(str.strip)
    .filter(bool)
)


@given(
    st.lists(st.tuples(CELL_TEXT.map("x{}".format), CELL_TEXT), min_size=1),
    st.sampled_from(",;\t|"),
)
def test_any_table_round_trips_and_values_are_not_expanded_as_placeholders(rows, delimiter):
    csv.writer(text := io.StringIO(), delimiter=delimiter).writerows([("a", "b"), *rows])

    assert read_requests(text.getvalue(), "{a} {{a}} {b}") == [f"{a} {{a}} {b}" for a, b in rows]


@given(st.sampled_from(list(FILE_VARIANTS.values())), st.integers(0, 150), st.binary(max_size=8))
def test_corrupted_file_is_parsed_or_raises_invalid_request(variant, offset, random_bytes):
    content = variant.encode() if isinstance(variant, str) else variant
    with suppress(InvalidRequest):
        assert read_requests(content[:offset] + random_bytes + content[offset + 1 :])


def build_result(text, **overrides):
    fields = dict.fromkeys(Result.model_fields) | {"session_id": "s", "status": "completed"}
    fields |= {
        "custom_id": text,
        "request": text,
        "response": text,
        "total_tokens": 1,
        "metadata": {},
    }
    return Result(**fields | overrides)


async def format_results(output_format, *results):
    async def iterate_pages():
        yield results

    return "".join([text async for text in serialize_results(iterate_pages(), output_format)])


@pytest.mark.parametrize("text", ["=1+1", "+1", "-1", "@SUM(A1)", "\t=1", "\r=1", "  =1", '=a";=b'])
async def test_csv_results_escape_formulas(text):
    table = await format_results("csv", build_result(text, error={"code": "c", "message": text}))
    _, row = csv.reader(io.StringIO(table, newline=""))

    assert [cell for cell in row if text in cell] == [f"'{text}"] * 4
    assert json.loads(await format_results("jsonl", build_result(text)))["response"] == text


def test_report_filename_is_sanitized_and_marks_a_failure(tmp_path):
    failed_result = build_result(
        "../a", status="failed", response=None, error={"code": "c", "message": "No."}
    )
    write_report(tmp_path, build_file_stem(2, 10, failed_result), failed_result)
    assert (tmp_path / "02-_a.failed.txt").read_text() == "c: No.\n"
    write_report(tmp_path, build_file_stem(2, 10, failed_result), build_result("../a"))

    assert [path.name for path in tmp_path.iterdir()] == ["02-_a.md"]
