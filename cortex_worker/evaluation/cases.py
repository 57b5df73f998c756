"""Reads a case file: a batch input file with the facts that each answer must and must not state."""

import re
import unicodedata
from decimal import Decimal
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from pydantic import JsonValue

from cortex_worker.base.errors import InvalidRequest
from cortex_worker.formats.batch_items import ExtraColumns, read_items_file
from cortex_worker.formats.rows import InvalidLine, Record
from cortex_worker.models.batches import BatchSubmitOptions, FileOptions, Item

_CURRENCY = "$€£¥"
_DIGITS = r"(?:(?:\d{1,3}(?:,\d{3})+|\d+)(?:\.\d+)?|\.\d+)(?:e[-+]?\d{1,3})?"
_NUMBER = rf"(?P<sign>-?)[{_CURRENCY}]?(?P<digits>{_DIGITS})"
_NUMERIC_FACT = re.compile(rf"\+?{_NUMBER} ?[%{_CURRENCY}]?")
# A letter or digit. East Asian scripts are excluded, because they put no spaces between words.
_WORD_CHARACTER = r"[^\W\u2e80-\ud7af]"
_WORD_START, _WORD_END = rf"(?<!{_WORD_CHARACTER})", rf"(?!{_WORD_CHARACTER})"
# Digits that are part of a word, a date, a time or a longer number are not a number of their own.
_NUMBER_START = rf"{_WORD_START}(?<!\.)(?<!{_WORD_CHARACTER}-)(?<!\d[,/:])"
_NUMBER_END = rf"{_WORD_END}(?![-.,/:]\d)"
_NUMBER_IN_TEXT = re.compile(rf"{_NUMBER_START}{_NUMBER}{_NUMBER_END}")
# A single comma may be a decimal or thousands separator, a space may separate two numbers, and
# parentheses or a trailing dash may be an accounting minus sign.
_AMBIGUOUS_NUMBER = re.compile(
    rf"[-+{_CURRENCY} ]*(\d[\d. ']*,\d+|\d+([ ']\d{{3}})+(\.\d+)?) ?[%{_CURRENCY}]?"
    rf"|\({_NUMBER}\)|{_DIGITS}-"
)
# Empty, or a spreadsheet formula's error value.
_EMPTY_VALUE = re.compile(r"|nan|#n/a|#[a-z/0]+[!?]")
_SPACED_THOUSANDS = re.compile(r"(?<=\d)[\u00a0\u2009\u202f](?=\d{3}\b)")
_EMPHASIS = re.compile(r"[*`]|(?<!\w)_+|(?<!_)_++(?!\w)")
_TYPOGRAPHY = str.maketrans("\u2010\u2011\u2013\u2212\u2018\u2019\u201c\u201d", "----''\"\"")


def _normalize_text(text: str) -> str:
    text = unicodedata.normalize("NFKC", _SPACED_THOUSANDS.sub("", text)).translate(_TYPOGRAPHY)
    return " ".join(_EMPHASIS.sub("", text).casefold().split()).rstrip(". ")


def _parse_number(number_match: re.Match[str]) -> Decimal:
    return Decimal(number_match["sign"] + number_match["digits"].replace(",", ""))


def require_unambiguous_fact(fact: str) -> None:
    if _EMPTY_VALUE.fullmatch(text := _normalize_text(fact)):
        raise InvalidRequest(f"'{fact}' has no value to match")
    if _AMBIGUOUS_NUMBER.fullmatch(text):
        raise InvalidRequest(f"'{fact}' is ambiguous; write a number as 1234 or -1.5")


class FactMatcher:
    """Searches a text: `fact in matcher` matches numbers by value, and others as whole words."""

    def __init__(self, text: str) -> None:
        self._text = _normalize_text(text)

    @cached_property
    def _numbers(self) -> set[Decimal]:
        return set(map(_parse_number, _NUMBER_IN_TEXT.finditer(self._text)))

    def __contains__(self, fact: str) -> bool:
        fact = _normalize_text(fact)
        if number_match := _NUMERIC_FACT.fullmatch(fact):
            return _parse_number(number_match) in self._numbers
        start, end = (
            _get_boundary_pattern(fact[0], _NUMBER_START, _WORD_START),
            _get_boundary_pattern(fact[-1], _NUMBER_END, _WORD_END),
        )
        return bool(re.search(start + re.escape(fact) + end, self._text))


def _get_boundary_pattern(character: str, number_boundary: str, word_boundary: str) -> str:
    return (
        number_boundary
        if character.isdigit()
        else word_boundary
        if re.match(_WORD_CHARACTER, character)
        else ""
    )


MAX_CASES, MAX_FACTS, MAX_FACT_CHARS = 10_000, 100, 1000
_COLUMNS = ExtraColumns(required_columns=("expected",), optional_columns=("forbidden",))


class Case(NamedTuple):
    item: Item  # Only this field is submitted. The facts never leave this process.
    expected: list[str]
    forbidden: list[str]

    @property
    def has_answer_in_request(self) -> bool:
        """Whether an answer that only repeats the request would be graded as correct."""
        request_matcher = FactMatcher(self.item.request or "")
        stated_facts = [
            fact for fact in (*self.expected, *self.forbidden) if fact in request_matcher
        ]
        return stated_facts == self.expected


def read_cases(
    path: Path, submit_options: BatchSubmitOptions, file_options: FileOptions
) -> tuple[list[Case], str | None]:
    """Return the cases, and the file's encoding if it had to be guessed."""
    facts: list[tuple[list[str], list[str]]] = []

    def collect_facts(record: Record) -> None:
        if len(facts) == MAX_CASES:
            raise InvalidLine(record.line, f"the file is over the limit of {MAX_CASES:,} cases")
        expected, forbidden = (
            _parse_fact_column(record, "expected"),
            _parse_fact_column(record, "forbidden"),
        )
        if not expected:
            raise InvalidLine(record.line, "'expected' is empty, so any answer would be right")
        for fact in forbidden:
            if any(fact in FactMatcher(case_facts) for case_facts in expected):
                raise InvalidLine(record.line, f"'{fact}' is both expected and forbidden")
        facts.append((expected, forbidden))

    parsed_file = read_items_file(
        path, submit_options, file_options, extra_columns=_COLUMNS._replace(on_record=collect_facts)
    )
    cases = [
        Case(item, *case_facts) for item, case_facts in zip(parsed_file.items, facts, strict=True)
    ]
    return cases, parsed_file.guessed_encoding


def _parse_fact_column(record: Record, column: str) -> list[str]:
    cell = record.values.get(column)
    try:
        raw_value = re.split(r"[;\n]", cell) if isinstance(cell, str) else cell
        parts = raw_value if isinstance(raw_value, list) else [raw_value]
        if len(facts := [fact for part in parts if (fact := _parse_fact(part))]) > MAX_FACTS:
            raise InvalidRequest(f"the cell is over the limit of {MAX_FACTS} facts")
    except InvalidRequest as error:
        raise InvalidLine(record.line, f"{column}: {error}") from None
    return facts


def _parse_fact(value: JsonValue) -> str:
    if isinstance(value, dict | list | bool):
        raise InvalidRequest("a fact must be text or a number")
    if len(fact := "" if value is None else str(value).strip()) > MAX_FACT_CHARS:
        raise InvalidRequest(f"a fact is over the limit of {MAX_FACT_CHARS:,} characters")
    if fact:
        require_unambiguous_fact(fact)
    return fact
