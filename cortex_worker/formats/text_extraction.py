"""Extracts the visible text of a file for a model prompt."""

import io
from collections.abc import Callable, Iterator
from typing import Any

lazy import docx
lazy from docx.oxml import parse_xml
lazy from pypdf import PdfReader

from cortex_worker.base.errors import CortexError, InvalidRequest
from cortex_worker.base.text import MAX_OUTPUT_CHARS, replace_lone_surrogates
from cortex_worker.config.functions import require_extra
from cortex_worker.formats.archives import open_checked_archive
from cortex_worker.formats.docx_visibility import HiddenTextFilter
from cortex_worker.formats.text import decode_plain_text
from cortex_worker.models.files import DOCX, XLSX, File
lazy from cortex_worker.formats.html_visibility import remove_hidden_elements
lazy from cortex_worker.formats.workbook import read_visible_lines

# A text box is stored twice, the second time as a fallback.
_VISIBLE_RUNS_XPATH = ".//w:r[not(ancestor::*[local-name()='Fallback'])]"
_CELLS_XPATH = "w:tc | w:sdt/w:sdtContent/w:tc"
HIDDEN_TEXT_NOTE = "[Hidden text was left out.]"


def extract_text(file: File) -> str | None:
    """Return the text of `file`, or None for a media type without text, such as an image."""
    media_type = file.media_type
    read_parts = _READERS.get(
        media_type,
        _read_plain_text if media_type.startswith("text/") or media_type.endswith("json") else None,
    )
    if read_parts is None:
        return None
    parts, char_count = [], 0
    try:
        for part in read_parts(file.content):
            parts.append(part)
            if (char_count := char_count + len(part)) > MAX_OUTPUT_CHARS:
                raise InvalidRequest(
                    f"the extracted text is over the limit of {MAX_OUTPUT_CHARS:,} characters"
                )
    except CortexError as error:
        raise InvalidRequest(f"{file.name}: {error}") from None
    except Exception as error:  # noqa: BLE001 - A corrupt file can raise any exception.
        raise InvalidRequest(f"{file.name} cannot be read as {media_type}: {error}") from None
    return replace_lone_surrogates("\n".join(parts))


def _read_plain_text(content: bytes) -> Iterator[str]:
    yield decode_plain_text(content)


def _read_html(content: bytes) -> Iterator[str]:
    source = decode_plain_text(content)
    visible_source, has_hidden_text = remove_hidden_elements(source)
    yield f"{HIDDEN_TEXT_NOTE}\n{visible_source}" if has_hidden_text else source


def _read_pdf(content: bytes) -> Iterator[str]:
    require_extra("documents", "pypdf")

    for page_number, page in enumerate(PdfReader(io.BytesIO(content)).pages, start=1):
        text = page.extract_text().strip() or "(No text could be read here. It may be a scan.)"
        yield f"[page {page_number}]\n{text}"


def _read_docx(content: bytes) -> Iterator[str]:
    require_extra("documents", "docx")

    document = docx.Document(open_checked_archive(content))
    note_parts = {
        note_type: parse_xml(relationship.target_part.blob)
        for relationship in document.part.rels.values()
        if (note_type := relationship.reltype.rpartition("/")[2]) in ("footnotes", "endnotes")
    }
    hidden_text_filter = HiddenTextFilter(document.styles.element)
    for root in (document.element, *note_parts.values()):
        hidden_text_filter.remove_hidden_text(root)
    if hidden_text_filter.has_removed_text:
        yield HIDDEN_TEXT_NOTE
    yield from _iter_docx_lines(document.element)
    for note_type, root in note_parts.items():
        yield from (f"[{note_type[:-1]}] {note.strip()}" for note in _iter_docx_lines(root) if note)


def _iter_docx_lines(element: Any) -> Iterator[str]:
    """Yield the lines of `element`, with tracked changes accepted.

    python-docx's own traversal skips tracked insertions and form fields.
    """
    for child in element:
        if (tag := str(child.tag).rpartition("}")[2]) == "p":
            yield "".join(run.text for run in child.xpath(_VISIBLE_RUNS_XPATH))
        elif tag == "tr":
            yield " | ".join(" ".join(_iter_docx_lines(cell)) for cell in child.xpath(_CELLS_XPATH))
        else:
            yield from _iter_docx_lines(child)


def _read_xlsx(content: bytes) -> Iterator[str]:
    return read_visible_lines(content)


_READERS: dict[str, Callable[[bytes], Iterator[str]]] = {
    "application/pdf": _read_pdf,
    "text/html": _read_html,
    DOCX: _read_docx,
    XLSX: _read_xlsx,
}
