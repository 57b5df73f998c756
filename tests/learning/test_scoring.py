import json
from math import comb

import pytest

from cortex_worker.base.errors import InvalidRequest
from cortex_worker.evaluation.cases import FactMatcher, read_cases
from cortex_worker.evaluation.report import compute_paired_interval
from cortex_worker.formats.table_writer import render_xlsx
from cortex_worker.models.batches import BatchSubmitOptions, FileOptions


@pytest.mark.parametrize(
    ("fact", "matching_texts", "non_matching_texts"),
    [
        (
            "1234.5",
            ["It is $1,234.50.", "**1234.5**€", "1\u202f234.5", "共1234.5元"],
            ["11234.5", "1234.56", "-1234.5", "1234"],
        ),
        (
            "12",
            ["- 12 units", "(12%)", "12.0", "_12_", "11, 12, 13"],
            ["112", "12.4", "0.12", "12,000", "A12", "A-12", "2026-03-12", "12:30", "12k"],
        ),
        ("-5", ["\u22125 °C", "-$5"], ["5", "3-5"]),
        ("€1,234.00", ["1234 euros"], ["1.234"]),
        ("1.5E+03", ["1,500"], ["1.5"]),
        ("Oslo.", ["OSLO's", "|*Oslo*|"], ["Osloer", "Kroslo"]),
        ("New York", ["new\n  york"], ["New Yorker"]),
        ("2026-03-01", ["On 2026\u201103\u201101."], ["2026-03-011"]),
        ("C++", ["c++, mostly"], ["C"]),
        ("東京", ["答えは東京です"], ["京都"]),
    ],
)
def test_fact_matches_any_formatting_but_not_as_a_substring(
    fact, matching_texts, non_matching_texts
):
    assert [
        text for text in matching_texts + non_matching_texts if fact in FactMatcher(text)
    ] == matching_texts


def parse_cases(tmp_path, content, **batch_options):
    (path := tmp_path / "cases").write_bytes(
        content.encode() if isinstance(content, str) else content
    )
    cases, _ = read_cases(path, BatchSubmitOptions(**batch_options), FileOptions())
    return [(case.item.request, case.expected, case.forbidden) for case in cases]


def test_every_file_format_yields_the_same_cases(tmp_path):
    file_contents = [
        "request,expected,forbidden\nWho?,Oslo; 7,Bern\nHow many?,12.5,\n",
        '\ufeffCases\r\n\r\nRequest;Expected;Forbidden\r\nWho?;"Oslo\r\n7";Bern\r\nHow many?;12.5;',
        '{"request": "Who?", "expected": ["Oslo", 7], "forbidden": "Bern"}\n'
        '{"request": "How many?", "expected": 12.5}',
        render_xlsx(
            [["request", "expected", "forbidden"], ["Who?", "Oslo;7;", "Bern"], ["How many?", 12.5]]
        ),
    ]
    for content in file_contents:
        assert parse_cases(tmp_path, content) == [
            ("Who?", ["Oslo", "7"], ["Bern"]),
            ("How many?", ["12.5"], []),
        ]
    assert parse_cases(tmp_path, "a,expected\nx,0", template="Is {a}?") == [("Is x?", ["0"], [])]


def build_case_line(**fields):
    return json.dumps({"request": "Q", **fields}) + "\n"


@pytest.mark.parametrize(
    ("content", "expected_error"),
    [
        ("request,expect\nQ,1", ":1: there is no column 'expected'"),
        ("request,expected\nQ,1\nR, ; ", ":3: 'expected' is empty"),
        ("request;expected\nQ;1,234", ":2: expected: '1,234' is ambiguous"),
        ("request;expected\nQ;1.234,5", "is ambiguous"),
        (build_case_line(expected="(12.5)"), "is ambiguous"),
        (build_case_line(expected="#DIV/0!"), "no value to match"),
        (build_case_line(expected="**"), "no value to match"),
        (build_case_line(expected={"a": 1}), "text or a number"),
        (build_case_line(expected=7, forbidden="7.0"), "both expected and forbidden"),
        (build_case_line(expected=list(range(101))), "limit of 100 facts"),
        (build_case_line(expected="x" * 1001), "limit of 1,000 characters"),
        pytest.param(
            build_case_line(expected=1) * 10_001, ":10001: .* 10,000 cases", id="too many"
        ),
    ],
)
def test_unscorable_case_is_rejected_with_its_line_number(tmp_path, content, expected_error):
    with pytest.raises(InvalidRequest, match=expected_error):
        parse_cases(tmp_path, content)


@pytest.mark.parametrize("case_count", [1, 3, 8, 20])
def test_interval_has_95_percent_coverage_for_small_samples(case_count):
    """Compute exact coverage over all outcomes, for a grid of true gain and loss probabilities."""
    intervals = {
        (gains, losses): compute_paired_interval(gains, losses, case_count)
        for gains in range(case_count + 1)
        for losses in range(case_count + 1 - gains)
    }
    for gain_rate, loss_rate in (
        (gain_step / 20, loss_step / 20)
        for gain_step in range(21)
        for loss_step in range(21 - gain_step)
    ):
        tie_rate = max(1 - gain_rate - loss_rate, 0)
        coverage = sum(
            comb(case_count, gains)
            * comb(case_count - gains, losses)
            * gain_rate**gains
            * loss_rate**losses
            * tie_rate ** (case_count - gains - losses)
            for (gains, losses), (low, high) in intervals.items()
            if low <= gain_rate - loss_rate <= high
        )
        assert coverage >= 0.95, (gain_rate, loss_rate)


def test_interval_agrees_with_the_exact_sign_test_and_narrows_with_more_cases():
    assert compute_paired_interval(5, 0, 12)[0] < 0 < compute_paired_interval(6, 0, 12)[0]
    assert compute_paired_interval(100, 50, 1000) == pytest.approx((0.026, 0.074), abs=0.002)
