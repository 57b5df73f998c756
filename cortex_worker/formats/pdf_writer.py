"""Renders the HTML that Markdown produces as a PDF."""

import re
from pathlib import Path

from fpdf import FPDF, TextStyle
from fpdf.errors import FPDFException

_FONT_DIRECTORY = Path("/usr/share/fonts")


def render_pdf(html: str) -> bytes:
    pdf, family, styles = FPDF(), "helvetica", {}
    pdf.core_fonts_encoding = "windows-1252"
    missing_chars = set(html) - set(html.encode("cp1252", "ignore").decode("cp1252"))
    if missing_chars and (regular_font := next(_FONT_DIRECTORY.rglob("DejaVuSans.ttf"), None)):
        family = "dejavu"
        for style, suffix in (("", ""), ("I", ""), ("B", "-Bold"), ("BI", "-Bold")):
            pdf.add_font(family, style, regular_font.with_name(f"DejaVuSans{suffix}.ttf"))
        styles = {tag: TextStyle(font_family=family) for tag in ("code", "pre")}
        code_points = pdf.fonts[family].cmap  # type: ignore[union-attr]
        missing_chars = {char for char in missing_chars if ord(char) not in code_points}
    if missing_chars:
        sample = "".join(sorted(missing_chars))[:20]
        raise ValueError(
            f"No installed font has the characters {sample}. Remove them, or create a .docx."
        )
    pdf.add_page()
    try:
        pdf.write_html(
            _strip_cell_markup(html), font_family=family, tag_styles=styles, ul_bullet_char="•"
        )
    except (FPDFException, NotImplementedError) as error:
        raise ValueError(f"The content cannot be rendered as a PDF: {error}") from None
    return bytes(pdf.output())


def _strip_cell_markup(html: str) -> str:
    """Remove the tags inside table cells, because fpdf rejects mixed styles in a cell."""
    return re.sub(
        r"<(t[dh])\b[^>]*>(.*?)</\1>",
        lambda cell: f"<{cell[1]} align=left>{re.sub('<[^>]*>', '', cell[2])}</{cell[1]}>",
        html,
    )
