"""/v1/batches"""

from typing import Annotated

from fastapi import APIRouter, Query, Request
from fastapi.responses import StreamingResponse

from cortex_api.http.routes import IdempotencyKey, ServicesDependency
from cortex_worker.base.text import Label
from cortex_worker.formats.batch_results import ResultFormat, serialize_results
from cortex_worker.models.batches import (
    Batch,
    BatchFilter,
    BatchRetry,
    BatchSubmission,
    ItemFilter,
    Preview,
    Result,
    ResumedBatch,
    Upload,
)
from cortex_worker.models.common import Page
from cortex_worker.models.sessions import Resumption

router = APIRouter(prefix="/batches", tags=["batches"])
_DEFAULT_RETRY = BatchRetry()
_MEDIA_TYPES = {"jsonl": "application/x-ndjson", "csv": "text/csv"}
_FILE_BODY_CONTENT = {
    "application/octet-stream": {"schema": {"type": "string", "format": "binary"}}
}


@router.post("", status_code=202)
async def submit_batch(
    services: ServicesDependency,
    submission: BatchSubmission,
    idempotency_key: IdempotencyKey = None,
) -> Batch:
    """Store a batch and its items atomically.

    Repeating an `Idempotency-Key` returns the same batch.
    """
    return await services.batches.submit(submission, idempotency_key)


@router.post(
    "/upload", status_code=202, openapi_extra={"requestBody": {"content": _FILE_BODY_CONTENT}}
)
async def upload_batch(
    services: ServicesDependency,
    request: Request,
    upload: Annotated[Upload, Query()],
    idempotency_key: IdempotencyKey = None,
) -> Batch:
    """Submit a batch from the request body, which is a JSON Lines, CSV or xlsx file."""
    return await services.batches.upload(await request.body(), upload, idempotency_key)


@router.post("/preview", openapi_extra={"requestBody": {"content": _FILE_BODY_CONTENT}})
async def preview_batch(
    services: ServicesDependency, request: Request, upload: Annotated[Upload, Query()]
) -> Preview:
    """Validate a file as `upload` does, and return its first items without storing anything."""
    return await services.batches.preview(await request.body(), upload)


@router.get("")
async def list_batches(
    services: ServicesDependency, filters: Annotated[BatchFilter, Query()]
) -> Page[Batch]:
    """List batches, newest first."""
    return await services.batches.find(filters)


@router.get("/{batch_id}")
async def get_batch(services: ServicesDependency, batch_id: Label) -> Batch:
    return await services.batches.get(batch_id)


@router.get("/{batch_id}/items")
async def list_items(
    services: ServicesDependency, batch_id: Label, filters: Annotated[ItemFilter, Query()]
) -> Page[Result]:
    """Return a page of item results, in input order."""
    return await services.batches.items(batch_id, filters)


@router.get(
    "/{batch_id}/results",
    response_class=StreamingResponse,
    responses={200: {"content": {media_type: {} for media_type in _MEDIA_TYPES.values()}}},
)
async def batch_results(
    services: ServicesDependency, batch_id: Label, format: ResultFormat = "jsonl"
) -> StreamingResponse:
    """Stream one line per item, finished or not, in input order."""
    await services.batches.require_batch(batch_id)
    chunks = serialize_results(services.batches.results(batch_id), format)
    return StreamingResponse(chunks, media_type=_MEDIA_TYPES[format])


@router.post("/{batch_id}/pause")
async def pause_batch(services: ServicesDependency, batch_id: Label) -> Batch:
    """Stop starting items. Running items continue to completion."""
    return await services.batches.pause(batch_id)


@router.post("/{batch_id}/resume")
async def resume_batch(
    services: ServicesDependency, batch_id: Label, resumption: Resumption = Resumption()
) -> ResumedBatch:
    """Resume the batch, and retry the items that failed for a shared cause, such as an outage."""
    return await services.batches.resume(batch_id, resumption)


@router.post("/{batch_id}/retry")
async def retry_batch(
    services: ServicesDependency, batch_id: Label, retry: BatchRetry = _DEFAULT_RETRY
) -> ResumedBatch:
    """Run the remaining steps of each item that did not complete.

    Items with `tool_outcome_unknown` are skipped, unless `include_unknown_outcomes` is true.
    """
    return await services.batches.retry(
        batch_id, retry, include_unknown_outcomes=retry.include_unknown_outcomes
    )


@router.post("/{batch_id}/cancel")
async def cancel_batch(services: ServicesDependency, batch_id: Label) -> Batch:
    """Cancel the batch, and abort its in-flight calls."""
    return await services.batches.cancel(batch_id)
