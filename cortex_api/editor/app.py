"""The editor's routes. No route awaits while it modifies the draft, so no lock is needed."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

from fastapi import APIRouter, Body, FastAPI, Request
from pydantic import StringConstraints
from starlette.middleware.body_limit import RequestBodyLimitMiddleware

from cortex_api.console.static_pages import StaticPages
from cortex_api.editor import views
from cortex_api.editor.auth import EditorAuthMiddleware, EditorTokens, get_bearer_token
from cortex_api.editor.draft import Draft, DraftEdit, ValidatedKeyPath
from cortex_api.editor.draft_checks import run_draft_checks
from cortex_api.http.errors import add_error_handlers
from cortex_worker.admin.diagnostics import Check
from cortex_worker.base.errors import ConfigError, Conflict, InvalidRequest
from cortex_worker.config.yaml_file import MAX_BYTES

MAX_SECRET_CHARS = 32_768
Secret = Annotated[
    str, StringConstraints(strip_whitespace=True, min_length=1, max_length=MAX_SECRET_CHARS)
]
JsonView = dict[str, Any]


def create_app(
    draft: Draft,
    tokens: EditorTokens,
    on_saved: Callable[[], None],
    on_finished: Callable[[], None],
) -> FastAPI:
    api = APIRouter(prefix="/api")

    @contextmanager
    def sync_draft(version: int | None = None) -> Iterator[None]:
        """Reload the draft if its file changed, and raise `Conflict` if `version` is stale."""
        try:
            draft.reload_if_changed()
        except ConfigError as error:
            raise Conflict(draft.redact(str(error)), code="unreadable") from None
        if version not in (None, draft.version):
            cause = draft.notice or "The draft was changed in another tab."
            raise Conflict(f"{cause} Review the draft and try again.", code="stale")
        try:
            yield
        except (ConfigError, InvalidRequest) as error:
            raise InvalidRequest(draft.redact(str(error)), code=error.code) from None
        if version is not None:
            draft.notice = ""

    @api.post("/enter")
    async def sign_in(request: Request) -> JsonView:
        return {"token": tokens.exchange_link_token(get_bearer_token(request.headers))}

    @api.get("/form")
    async def get_form() -> JsonView:
        return views.build_form_view()

    @api.get("/draft")
    async def get_state() -> JsonView:
        with sync_draft():
            return views.build_state_view(draft)

    @api.post("/edits")
    async def edit_draft(version: int, edit: DraftEdit) -> JsonView:
        with sync_draft(version):
            draft.apply_edit(edit)
        return views.build_state_view(draft)

    @api.post("/variables")
    async def set_variable(
        version: int, name: Annotated[str, Body()], value: Annotated[Secret, Body()]
    ) -> JsonView:
        with sync_draft(version):
            draft.set_variable(name, value)
        return views.build_state_view(draft)

    @api.post("/keys")
    async def set_key(
        version: int, where: Annotated[ValidatedKeyPath, Body()], value: Annotated[Secret, Body()]
    ) -> JsonView:
        with sync_draft(version):
            draft.set_key(where, value)
        return views.build_state_view(draft)

    @api.post("/discard")
    async def discard_draft(version: int) -> JsonView:
        with sync_draft(version):
            draft.discard()
        return views.build_state_view(draft)

    @api.get("/review")
    async def review_draft() -> JsonView:
        with sync_draft():
            return views.build_state_view(draft) | {"review": views.build_review_view(draft)}

    @api.post("/save")
    async def save_draft(version: int) -> JsonView:
        with sync_draft(version):
            draft.save()
        on_saved()
        return views.build_state_view(draft)

    @api.post("/trials")
    async def run_checks(where: Annotated[ValidatedKeyPath, Body(embed=True)]) -> list[Check]:
        with sync_draft():
            return await run_draft_checks(draft, where)

    @api.post("/finish")
    async def finish_editing() -> JsonView:
        on_finished()
        return {}

    app = FastAPI(openapi_url=None)
    app.include_router(api)
    app.mount("/", StaticPages(Path(__file__).with_name("static")))
    add_error_handlers(app)
    app.add_middleware(RequestBodyLimitMiddleware, max_body_size=MAX_BYTES)
    app.add_middleware(EditorAuthMiddleware, tokens=tokens)
    return app
