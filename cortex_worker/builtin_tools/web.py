"""Tools that search the web without an API key, and read a page."""

import asyncio
from urllib.parse import urlsplit

lazy from ddgs import DDGS
lazy from ddgs.exceptions import DDGSException
lazy from markdownify import markdownify

from cortex_worker.base.errors import InvalidRequest
from cortex_worker.builtin_tools.context import ToolContext, create_builtin_tool
from cortex_worker.formats.text import decode_text
from cortex_worker.formats.text_extraction import HIDDEN_TEXT_NOTE, extract_text
from cortex_worker.models.files import File
from cortex_worker.tools.spec import Tool
lazy from cortex_worker.formats.html_visibility import remove_hidden_elements
lazy from cortex_worker.http_client.client import fetch_page


def build_web_tools(tool_context: ToolContext) -> list[Tool]:
    async def web_search(query: str) -> list[dict[str, str]]:
        """Search the web. Gives titles, addresses and snippets."""
        try:
            return await asyncio.to_thread(lambda: DDGS(timeout=15).text(query, max_results=8))
        except DDGSException as error:
            raise ValueError(f"The search failed: {error}") from None

    async def read_page(url: str) -> str:
        """Read the web page or PDF at an http or https address."""
        if urlsplit(url).scheme not in ("http", "https"):
            raise ValueError("`url` must start with http:// or https://")
        content, media_type, charset = await fetch_page(
            url, tool_context.config.web.allowed_networks
        )
        try:
            return await asyncio.to_thread(_extract_page_text, content, media_type, charset)
        except InvalidRequest as error:
            raise ValueError(f"The page cannot be read: {error}") from None

    return [create_builtin_tool(web_search, True), create_builtin_tool(read_page, True)]


def _extract_page_text(content: bytes, media_type: str, charset: str | None) -> str:
    if media_type == "application/pdf":
        return extract_text(File(name="page.pdf", content=content)) or ""
    # The parser also honours an encoding that the page declares.
    if "html" in media_type:
        html, has_hidden_text = remove_hidden_elements(content, charset)
        text = str(markdownify(html, strip=["img"], heading_style="ATX"))
        return f"{HIDDEN_TEXT_NOTE}\n{text}" if has_hidden_text else text
    if media_type.startswith("text/") or media_type.endswith(("json", "xml")):
        return decode_text(content, charset)[0]
    raise ValueError(f"Cannot extract text from the media type {media_type}.")
