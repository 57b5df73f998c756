"""The fleet's metrics in Prometheus's text format. Every API process returns the same values."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import accumulate

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
)
from prometheus_client.metrics_core import Metric as Family
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from cortex_worker.admin.queries import metrics as metric_queries
from cortex_worker.engine import Engine
from cortex_worker.models.states import BatchStatus, SessionStatus
from cortex_worker.sessions.admission import count_demand
from cortex_worker.sessions.queries import workers
from cortex_worker.telemetry import meter
from cortex_worker.telemetry.meter import Series


class _StaticCollector(Collector):
    def __init__(self, families: Iterable[Family]) -> None:
        self._families = families

    def collect(self) -> Iterable[Family]:
        return self._families


async def render_metrics(engine: Engine) -> bytes:
    schedules = {
        row["name"]: row for row in await metric_queries.fetch_schedule_outcomes(engine.db)
    }
    families = [
        *await _collect_gauges(engine),
        _build_gauge(
            "cortex_schedule_last_success_timestamp_seconds",
            "Finish time of the schedule's last completed run; 0 if there is none.",
            "schedule",
            {name: row["succeeded_at"] or 0 for name, row in schedules.items()},
        ),
        _build_gauge(
            "cortex_schedule_last_run_failed",
            "1 if the schedule's last finished run did not complete or could not start.",
            "schedule",
            {name: row["failed"] or 0 for name, row in schedules.items()},
        ),
        *_build_counters(await metric_queries.fetch_totals(engine.db), schedules),
    ]
    registry = CollectorRegistry()
    registry.register(_StaticCollector(families))
    return generate_latest(registry)


def _build_gauge(
    name: str, help_text: str, label: str, values: Mapping[str, float], *default_labels: str
) -> Family:
    family = GaugeMetricFamily(name, help_text, labels=[label] if label else [])
    for label_value, value in (dict.fromkeys(default_labels, 0.0) | dict(values)).items():
        family.add_metric([label_value] if label else [], value)
    return family


async def _collect_gauges(engine: Engine) -> list[Family]:
    gauge_values, queues = (
        await metric_queries.fetch_gauge_values(engine.db, engine.owner),
        engine.config.queues,
    )
    live_workers = await workers.fetch_accepting_workers(engine.db, engine.owner)
    workers_by_queue = {
        queue: [worker for worker in live_workers if queue in worker.queues] for queue in queues
    }
    session_counts = gauge_values["sessions"] | {SessionStatus.QUEUED: gauge_values["queued"][""]}
    return [
        _build_gauge(
            "cortex_demand",
            "The demand that /v1/scaling returns.",
            "queue",
            {queue: await count_demand(engine, queue) for queue in queues},
        ),
        _build_gauge(
            "cortex_workers",
            "Live workers that accept steps.",
            "queue",
            {queue: len(workers_by_queue[queue]) for queue in queues},
        ),
        _build_gauge(
            "cortex_worker_slots",
            "Total step concurrency of the live workers.",
            "queue",
            {
                queue: sum(worker.concurrency for worker in workers_by_queue[queue])
                for queue in queues
            },
        ),
        _build_gauge(
            "cortex_sessions",
            "Unfinished sessions.",
            "status",
            session_counts,
            *(status for status in SessionStatus if not status.finished),
        ),
        _build_gauge(
            "cortex_batches",
            "Unfinished batches.",
            "status",
            gauge_values["batches"],
            *(status for status in BatchStatus if not status.finished),
        ),
        _build_gauge(
            "cortex_webhooks_failing",
            "Undelivered webhooks with two or more attempts.",
            "",
            gauge_values["webhooks"],
        ),
        _build_gauge(
            "cortex_oldest_step_wait_seconds",
            "Age of the oldest step that is sent but not claimed.",
            "queue",
            gauge_values["oldest_sent"],
            *queues,
        ),
        _build_gauge(
            "cortex_oldest_queued_seconds",
            "Age of the oldest session that awaits admission, excluding paused batches.",
            "kind",
            gauge_values["oldest_queued"],
            *("session", "batch_item"),
        ),
    ]


def _build_counters(
    stored_totals: Mapping[Series, float], schedules: Iterable[str]
) -> Iterator[Family]:
    """Yield the counters and the step duration histogram.

    Series that alerts use start at 0, because Prometheus detects no increase in a new series.
    """
    tick_series = [
        (meter.TICKS.name, name, state)
        for name in schedules
        for state in ("missed", "skipped", "failed")
    ]
    session_series = [(meter.SESSIONS.name, status) for status in SessionStatus if status.finished]
    unlabelled_series = [(metric.name,) for metric in meter.COUNTERS if not metric.labels]
    values: dict[Series, float] = dict.fromkeys(
        (*tick_series, *session_series, *unlabelled_series), 0.0
    )
    values |= {
        key: total
        for key, total in stored_totals.items()
        if key[0] != meter.TICKS.name or key in values
    }
    for metric in meter.COUNTERS:
        counter = CounterMetricFamily(metric.name, metric.help, labels=metric.labels)
        for name, *labels in sorted(values):
            if name == metric.name:
                counter.add_metric(labels, values[name, *labels])
        yield counter
    name, help_text, label_names = meter.STEP_SECONDS
    histogram = HistogramMetricFamily(name, help_text, labels=label_names)
    for series in sorted({key[:-1] for key in values if key[0] == name}):
        counts = accumulate(values.get((*series, str(bound)), 0) for bound in meter.BUCKETS)
        buckets = list(zip(map(floatToGoString, meter.BUCKETS), counts, strict=True))
        histogram.add_metric(series[1:], buckets, values[*series, "sum"])
    yield histogram
