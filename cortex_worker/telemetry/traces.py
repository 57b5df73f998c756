"""Spans that follow OpenTelemetry's GenAI conventions.

Without a tracer provider, none is created.
"""

import os
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from opentelemetry import trace
from opentelemetry.trace import Span, StatusCode
from opentelemetry.trace import SpanKind as SpanKind
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
lazy from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
lazy from opentelemetry.sdk.trace import TracerProvider
lazy from opentelemetry.sdk.trace.export import BatchSpanProcessor

from cortex_worker.base.errors import ConfigError, CortexError, ErrorInfo

_TRACER = trace.get_tracer("cortex_worker")
_W3C_PROPAGATOR = TraceContextTextMapPropagator()
_NO_SPAN = nullcontext()


def configure_trace_export() -> None:
    """Export traces if an OTLP endpoint is set in the environment.

    Only Cortex's own processes call this. A program that uses the library sets its own provider.
    """
    if not any(os.environ.get(f"OTEL_EXPORTER_OTLP_{infix}ENDPOINT") for infix in ("", "TRACES_")):
        return
    os.environ.setdefault("OTEL_SERVICE_NAME", "cortex")
    try:
        provider = TracerProvider()
        provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
    except ImportError:
        raise ConfigError("To export traces, install the extra: cortex-worker[otel]") from None
    trace.set_tracer_provider(provider)


def is_tracing_enabled() -> bool:
    return not isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider)


def start_span(
    name: str,
    attributes: Mapping[str, Any],
    kind: SpanKind = SpanKind.INTERNAL,
    traceparent: str | None = None,
    started_at: float | None = None,
) -> AbstractContextManager[Span | None]:
    """Start a span. `traceparent` is a result of `create_session_span`, from any process.

    An empty `traceparent` starts a new trace, and None continues the current trace.
    """
    return (
        _start_recorded_span(name, attributes, kind, traceparent, started_at)
        if is_tracing_enabled()
        else _NO_SPAN
    )


@contextmanager
def _start_recorded_span(
    name: str,
    attributes: Mapping[str, Any],
    kind: SpanKind,
    traceparent: str | None,
    started_at: float | None,
) -> Iterator[Span]:
    with _TRACER.start_as_current_span(
        name,
        context=None
        if traceparent is None
        else _W3C_PROPAGATOR.extract({"traceparent": traceparent}),
        kind=kind,
        attributes={key: value for key, value in attributes.items() if value is not None},
        start_time=int(started_at * 1e9) if started_at else None,
        record_exception=False,  # An error message may contain user text.
        set_status_on_exception=False,
    ) as span:
        try:
            yield span
        except Exception as error:
            error_type = str(getattr(error, "status", None) or type(error).__name__)
            mark_span_failed(span, error.code if isinstance(error, CortexError) else error_type)
            raise


def mark_span_failed(span: Span | None, cause: ErrorInfo | str | None) -> None:
    if span and cause:
        span.set_attribute("error.type", cause if isinstance(cause, str) else cause.code)
        span.set_status(StatusCode.ERROR)


def create_session_span(name: str, session_id: str, traceparent: str | None = None) -> str | None:
    """Create the parent span of all the session's steps, and return its `traceparent`."""
    carrier: dict[str, str] = {}
    with start_span(
        name, {"cortex.session_id": session_id}, SpanKind.PRODUCER, traceparent
    ) as span:
        if span:
            _W3C_PROPAGATOR.inject(carrier)
    return carrier.get("traceparent")


def get_trace_id() -> str | None:
    context = trace.get_current_span().get_span_context()
    return trace.format_trace_id(context.trace_id) if context.is_valid else None
