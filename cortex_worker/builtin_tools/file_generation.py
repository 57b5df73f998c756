"""Tools that generate documents and images for the user."""

import asyncio

from cortex_worker.builtin_tools.context import ToolContext, create_builtin_tool
from cortex_worker.models.files import FileName
from cortex_worker.tools.spec import Tool
lazy from cortex_worker.formats.document_writer import build_document


def build_document_tools(tool_context: ToolContext) -> list[Tool]:
    async def create_document(name: FileName, content: str) -> str:
        """Make a file for the user. Write Markdown for a name that ends in .md, .html, .docx or
        .pdf, and CSV for one that ends in .csv or .xlsx."""
        file_info = await tool_context.store.save_file(
            await asyncio.to_thread(build_document, name, content)
        )
        return f"Saved for the user: {file_info.path}"

    return [create_builtin_tool(create_document, True)]


def build_image_tools(tool_context: ToolContext) -> list[Tool]:
    async def generate_image(name: FileName, prompt: str) -> str:
        """Make an image for the user, from a description."""
        file_info = await tool_context.generate_image(name.partition(".")[0][:100], prompt)
        return f"Saved for the user: {file_info.path}"

    return [create_builtin_tool(generate_image, True)]
