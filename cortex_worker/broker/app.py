"""The Celery app: on Redis for a fleet, in memory for an embedded engine."""

from typing import Any
from urllib.parse import quote

from celery import Celery
from celery.bootsteps import Step
from kombu.utils.uuid import uuid

from cortex_worker.broker.celery_patches.message import CeleryApp
from cortex_worker.config.settings import parse_sentinel_url
from cortex_worker.models.plan import DEFAULT_QUEUE

REDIS_TIMEOUT_SECONDS = 2

_COMMON_SETTINGS = {
    "task_default_queue": DEFAULT_QUEUE,
    "task_publish_retry_policy": {"max_retries": 1, "interval_start": 0},
    "worker_hijack_root_logger": False,
    "worker_disable_rate_limits": True,
    "worker_prefetch_multiplier": 0,  # The pool's free slots limit consumption.
    "worker_enable_prefetch_count_reduction": False,
    "worker_cancel_long_running_tasks_on_connection_loss": True,  # Affects late acks only.
    "worker_detect_quorum_queues": False,
    "broker_connection_retry_on_startup": True,
    "broker_connection_max_retries": None,
    "broker_channel_error_retry": True,
    "result_backend_thread_safe": True,
}


def _build_app(broker_url: str, backend_url: str, **settings: Any) -> Celery:
    """Build an app that is isolated from the host's CELERY_* variables, current app and Django."""
    app = CeleryApp("cortex", set_as_current=False, fixups=[])
    app.backend_cls = backend_url
    app.conf.update(
        _COMMON_SETTINGS, broker_read_url=broker_url, broker_write_url=broker_url, **settings
    )
    return app


def build_fleet_app(url: str, prefix: str) -> Celery:
    transport_options: dict[str, Any] = {"global_keyprefix": f"{prefix}:"}
    backend, tls = "ChordCounter", None
    if sentinels := parse_sentinel_url(url):
        credentials = ":".join(
            quote(part or "", safe="") for part in (sentinels.username, sentinels.password)
        )
        hosts = (
            f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
            for host, port in sentinels.hosts
        )
        url = ";".join(f"sentinel://{credentials}@{host}/{sentinels.db}" for host in hosts)
        sentinel_options = {
            "password": sentinels.sentinel_password,
            "socket_timeout": REDIS_TIMEOUT_SECONDS,
        }
        if tls := sentinels.tls:
            sentinel_options |= {"ssl": True, **tls}
        transport_options |= {"master_name": sentinels.master, "sentinel_kwargs": sentinel_options}
        backend = "SentinelChordCounter"
    elif url.startswith("rediss://") and "ssl_cert_reqs" not in url:
        # Kombu does not verify certificates by default.
        url += f"{'&' if '?' in url else '?'}ssl_cert_reqs=required"
    return _build_app(
        url,
        f"cortex_worker.broker.celery_patches.backend:{backend}+{url}",
        broker_use_ssl=tls,
        redis_backend_use_ssl=tls,
        broker_transport_options={
            **transport_options,
            # Recovery works from the database, so Redis need not track unacknowledged messages.
            "ack_emulation": False,
            "socket_timeout": REDIS_TIMEOUT_SECONDS,
            "socket_connect_timeout": REDIS_TIMEOUT_SECONDS,
            "socket_keepalive": True,
            "health_check_interval": 5,
            "priority_steps": [0, 1],  # Single requests first, then batch items.
        },
        result_backend_transport_options={**transport_options, "retry_policy": {"max_retries": 0}},
        redis_socket_timeout=REDIS_TIMEOUT_SECONDS,
        redis_socket_connect_timeout=REDIS_TIMEOUT_SECONDS,
        task_ignore_result=True,  # Only the in-memory chord counts stored results.
        worker_send_task_events=True,
    )


def build_monitoring_app(url: str, prefix: str) -> Celery:
    """Build the app for Flower and Celery's own commands.

    The app has no tasks, so it refuses to start a worker, which would consume messages.
    """

    class RefuseToStart(Step):
        def __init__(self, *_: Any, **__: Any) -> None:
            raise SystemExit("Start a worker with `cortex worker`.")

    app = build_fleet_app(url, prefix)
    app.steps["worker"].add(RefuseToStart)
    return app


def build_embedded_app() -> Celery:
    """Build an in-memory app with a unique queue prefix.

    The memory transport's queues are global to the process, so apps would otherwise share them.
    """
    return _build_app(
        "memory://localhost",
        "cache+memory://",
        broker_transport_options={"polling_interval": 0.005},
        worker_enable_remote_control=False,
        cortex_queue_prefix=f"{uuid()}.",
    )
