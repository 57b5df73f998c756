"""Converts Markdown to a tree of a few plain elements, so that clients never handle markup."""

import re
import time
from collections.abc import Iterator, Sequence

from markdown_it import MarkdownIt
from markdown_it.rules_block import StateBlock
from markdown_it.rules_inline import StateInline
from markdown_it.token import Token
from pydantic import BaseModel

from cortex_worker.base.errors import TooLarge

MAX_MARKDOWN_CHARS = 100_000
MAX_CPU_SECONDS = 1
_MAX_DEPTH = 40
_SAFE_LINK = re.compile(r"https?://|mailto:", re.IGNORECASE)


def _check_deadline(state: StateBlock | StateInline, *_: object) -> bool:
    """Enforce the CPU deadline, as a parser rule that never matches.

    Long runs of brackets or tables would otherwise take minutes to parse.
    """
    if time.thread_time() > state.env["deadline"]:
        raise TooLarge(
            f"Parsing this Markdown is over the limit of {MAX_CPU_SECONDS} s of CPU time."
        )
    return False


_PARSER = MarkdownIt("js-default")  # Treats raw HTML as text.
_PARSER.block.ruler.before("table", "in_time", _check_deadline)
_PARSER.inline.ruler.before("text", "in_time", _check_deadline)


class Element(BaseModel):
    tag: str
    children: list[Element | str] = []
    href: str | None = None
    start: int | None = None  # The first number of an ordered list.
    align: str | None = None  # The alignment of a table cell.


def parse_markdown_tree(markdown: str) -> Element:
    """Parse `markdown`. An image becomes a link, because loading it would leak data in its URL."""
    stack = [root := Element(tag="div")]
    # A link reference can repeat one long URL many times.
    remaining_url_chars = 2 * MAX_MARKDOWN_CHARS

    def build_link(url: object) -> Element:
        nonlocal remaining_url_chars
        if (
            not _SAFE_LINK.match(href := str(url))
            or (remaining_url_chars := remaining_url_chars - len(href)) < 0
        ):
            return Element(tag="span")
        return Element(tag="a", href=href)

    tokens = _PARSER.parse(markdown, {"deadline": time.thread_time() + MAX_CPU_SECONDS})
    for token in _flatten_tokens(tokens):
        if token.nesting < 0:
            stack.pop()
        elif token.type == "image":
            stack[-1].children.append(image := build_link(token.attrs["src"]))
            image.children.append(f"[Image: {token.content}]" if token.content else "[Image]")
        elif token.nesting == 0:
            stack[-1].children += filter(None, [_build_leaf(token)])
        elif token.hidden or len(stack) > _MAX_DEPTH:
            stack.append(stack[-1])
        else:
            element = (
                build_link(token.attrs["href"]) if token.tag == "a" else _build_container(token)
            )
            stack[-1].children.append(element)
            stack.append(element)
    return root


def _flatten_tokens(tokens: Sequence[Token]) -> Iterator[Token]:
    for token in tokens:
        yield from (token.children or ()) if token.type == "inline" else (token,)


def _build_container(token: Token) -> Element:
    align = str(token.attrs.get("style", "")).removeprefix("text-align:")
    return Element(tag=token.tag, start=token.attrs.get("start"), align=align or None)


def _build_leaf(token: Token) -> Element | str:
    if token.tag in ("br", "hr"):
        return Element(tag=token.tag)
    if token.tag == "code":
        return Element(tag="pre" if token.block else "code", children=[token.content])
    return token.content
