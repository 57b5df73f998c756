"""Routes for the console: its pages, its unauthenticated settings, and Markdown parsing."""

import asyncio

from fastapi import APIRouter, FastAPI
from fastapi.responses import RedirectResponse
from pydantic import BaseModel, Field

from cortex_api.console.static_pages import StaticPages
from cortex_worker.config.installation import Ui
from cortex_worker.formats.markdown_tree import MAX_MARKDOWN_CHARS, Element, parse_markdown_tree

CONSOLE_PATH = "/console"


def is_console_path(path: str) -> bool:
    return path in ("/", CONSOLE_PATH) or path.startswith(f"{CONSOLE_PATH}/")


def add_console(app: FastAPI, ui: Ui) -> None:
    @app.get("/", include_in_schema=False)
    @app.get(CONSOLE_PATH, include_in_schema=False)
    async def to_the_console() -> RedirectResponse:
        # Relative, so it works under any prefix.
        return RedirectResponse(f".{CONSOLE_PATH}/")

    @app.get(f"{CONSOLE_PATH}/settings.json", include_in_schema=False)
    async def get_settings() -> dict[str, str | bool]:
        return {"title": ui.title, "passwords": ui.auth.mode == "basic"}

    app.mount(CONSOLE_PATH, StaticPages())


router = APIRouter(tags=["markdown"])


class Markdown(BaseModel, extra="forbid"):
    text: str = Field(max_length=MAX_MARKDOWN_CHARS)


@router.post("/markdown", response_model_exclude_defaults=True)
async def read_markdown(markdown: Markdown) -> Element:
    """Parse Markdown into a tree that is safe to render.

    The tree has no HTML and no images, and only web and mail links.
    """
    return await asyncio.to_thread(parse_markdown_tree, markdown.text)
