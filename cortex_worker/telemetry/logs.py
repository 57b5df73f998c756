"""JSON log lines, with context fields that identify the current session and step."""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import UTC, datetime

from cortex_worker.config.redaction import Redactor
from cortex_worker.telemetry import traces

_LOG_CONTEXT: ContextVar[dict[str, str] | None] = ContextVar("cortex_about", default=None)


@contextmanager
def bind_log_context(**fields: str) -> Iterator[None]:
    """Add `fields` to every log line within the block, including those of a user's handler."""
    token = _LOG_CONTEXT.set(fields)
    try:
        yield
    finally:
        _LOG_CONTEXT.reset(token)


class JsonFormatter(logging.Formatter):
    """Formats a record as JSON. Its `fields`, passed in `extra`, become top-level keys."""

    def __init__(self, redact: Redactor) -> None:
        super().__init__()
        self._redact = redact

    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname,
            "logger": record.name,
            "message": record.getMessage(),
            "exception": self.formatException(record.exc_info) if record.exc_info else None,
            "trace_id": traces.get_trace_id(),
            **(_LOG_CONTEXT.get() or {}),
            **getattr(record, "fields", {}),
        }
        # Redact before encoding, because JSON escaping would hide a secret that contains a quote.
        return json.dumps(
            {
                key: self._redact(value) if isinstance(value, str) else value
                for key, value in line.items()
                if value is not None
            }
        )
