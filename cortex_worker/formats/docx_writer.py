"""Renders a Markdown syntax tree as a Word document."""

import io
from typing import Any

import docx
from markdown_it.tree import SyntaxTreeNode

_PARAGRAPH_STYLES = {"bullet_list": "List Bullet", "blockquote": "Quote"}
_FONT_OPTIONS = {"strong": {"bold": True}, "em": {"italic": True}}
_LINE_BREAKS = {"softbreak": " ", "hardbreak": "\n"}


def render_docx(tree: SyntaxTreeNode) -> bytes:
    _add_block(document := docx.Document(), tree, None)
    document.save(file := io.BytesIO())
    return file.getvalue()


def _add_block(document: Any, node: SyntaxTreeNode, style: str | None) -> None:
    if node.type == "table":
        rows = [row for section in node.children for row in section.children]
        table = document.add_table(0, len(rows[0].children), "Table Grid")
        for row in rows:
            for cell, cell_node in zip(table.add_row().cells, row.children, strict=True):
                _add_runs(cell.paragraphs[0], cell_node, bold=cell_node.type == "th")
    elif node.type == "heading":
        _add_runs(document.add_paragraph(style=f"Heading {node.tag[1]}"), node)
    elif node.type == "paragraph":
        _add_runs(document.add_paragraph(style=style), node)
    elif node.type in ("fence", "code_block"):
        document.add_paragraph(node.content, "macro")
    elif node.type == "ordered_list":
        # The numbers are literal text, because Word's automatic numbering would continue across all
        # the lists of a document.
        for number, item in enumerate(node.children, int(node.attrs.get("start", 1))):
            paragraph, blocks = document.add_paragraph(f"{number}.\t", "List"), item.children
            if blocks and blocks[0].type == "paragraph":
                _add_runs(paragraph, blocks[0])
                blocks = blocks[1:]
            for block in blocks:
                _add_block(document, block, "List Continue")
    else:
        for child in node.children:
            _add_block(document, child, _PARAGRAPH_STYLES.get(node.type, style))


def _add_runs(paragraph: Any, node: SyntaxTreeNode, **font: bool) -> None:
    for child in node.children:
        if child.children:
            _add_runs(paragraph, child, **font | _FONT_OPTIONS.get(child.type, {}))
            if child.type == "link":
                paragraph.add_run(f" ({child.attrs['href']})")
        else:
            run = paragraph.add_run(_LINE_BREAKS.get(child.type, child.content))
            run.bold, run.italic = font.get("bold"), font.get("italic")
