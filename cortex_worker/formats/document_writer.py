"""Generates documents from Markdown and tables from CSV.

A model's text is never interpreted as raw HTML or as a formula.
"""

import csv
import io
import re
from collections.abc import Callable
from pathlib import PurePath

from markdown_it import MarkdownIt
from markdown_it.tree import SyntaxTreeNode

from cortex_worker.config.functions import require_extra
from cortex_worker.formats.table_writer import escape_formula, render_csv, render_xlsx
from cortex_worker.formats.text import csv_reader
from cortex_worker.models.files import File
lazy from cortex_worker.formats.docx_writer import render_docx
lazy from cortex_worker.formats.pdf_writer import render_pdf

# Raw HTML is disabled. So are images, which a viewer or the PDF writer would fetch.
_MARKDOWN = MarkdownIt("js-default").disable(["image", "strikethrough"])
_NUMBER = re.compile(r"-?(0|[1-9]\d{0,14})(\.\d+)?", re.ASCII)
_CONTROL_CHARS = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")  # Invalid in XML.
_STYLESHEET = "body{font:16px/1.5 sans-serif;max-width:50em;margin:2em auto}td,th{padding:.2em 1em}"


def build_document(name: str, content: str) -> File:
    """Build a file in the format of `name`'s suffix. Raise ValueError for an invalid argument."""
    if (render_content := _WRITERS.get(PurePath(name).suffix.lower())) is None:
        raise ValueError(f"`name` must end with one of: {', '.join(_WRITERS)}")
    return File(name=name, content=render_content(_CONTROL_CHARS.sub("", content)))


def _render_html(text: str) -> bytes:
    head = f'<!doctype html><meta charset="utf-8"><style>{_STYLESHEET}</style>'
    return f"{head}\n{_MARKDOWN.render(text)}".encode()


def _parse_csv(text: str) -> list[list[str]]:
    try:
        return list(csv_reader(io.StringIO(text.strip()), strict=True))
    except csv.Error as error:
        raise ValueError(f"`content` must be CSV: {error}") from None


def _render_csv(text: str) -> bytes:
    rows = (
        [cell if _NUMBER.fullmatch(cell) else escape_formula(cell) for cell in row]
        for row in _parse_csv(text)
    )
    return render_csv(rows).encode("utf-8-sig")


def _render_xlsx(text: str) -> bytes:
    return render_xlsx(
        [float(cell) if _NUMBER.fullmatch(cell) else cell for cell in row]
        for row in _parse_csv(text)
    )


def _render_docx(text: str) -> bytes:
    require_extra("documents", "docx")

    return render_docx(SyntaxTreeNode(_MARKDOWN.parse(text)))


def _render_pdf(text: str) -> bytes:
    require_extra("documents", "fpdf")

    return render_pdf(_MARKDOWN.render(text))


_WRITERS: dict[str, Callable[[str], bytes]] = {
    ".md": str.encode,
    ".txt": str.encode,
    ".html": _render_html,
    ".docx": _render_docx,
    ".pdf": _render_pdf,
    ".csv": _render_csv,
    ".xlsx": _render_xlsx,
}
