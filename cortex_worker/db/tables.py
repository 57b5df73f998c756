"""The schema. Times are seconds since the epoch, taken from the database's clock."""

from enum import StrEnum
from typing import Any

from pydantic import JsonValue
from sqlalchemy import (
    BigInteger,
    Boolean,
    CheckConstraint,
    Column,
    Double,
    Enum,
    ForeignKey,
    ForeignKeyConstraint,
    Index,
    Integer,
    MetaData,
    Table,
    Text,
    and_,
    or_,
)

from cortex_worker.base.errors import ErrorInfo
from cortex_worker.db.columns import EncryptedJson, Json
from cortex_worker.models.answer import ValidationReport
from cortex_worker.models.audit import AuditEntry
from cortex_worker.models.batches import BatchSubmitOptions
from cortex_worker.models.budgets import Budget
from cortex_worker.models.calls import JournalEntry
from cortex_worker.models.events import Event
from cortex_worker.models.files import Content, FileInfo
from cortex_worker.models.identity import Principal, Scope
from cortex_worker.models.learning import DeltaState
from cortex_worker.models.memory import FactScope, Statement
from cortex_worker.models.plan import ExecutionPlan
from cortex_worker.models.questions import Question
from cortex_worker.models.records import SessionSettingsAndState
from cortex_worker.models.schedules import PinnedPlan, ScheduledBatch, ScheduleOptions, TickState
from cortex_worker.models.states import BatchStatus, SessionStatus, StepKind, StepState
from cortex_worker.models.teams import AntSpec
from cortex_worker.models.webhooks import Webhook

metadata = MetaData()


def _build_required_column(name: str, column_type: Any) -> Column[Any]:
    return Column(name, column_type, nullable=False)


def _build_enum_type(enum_class: type[StrEnum]) -> Enum:
    return Enum(
        enum_class,
        native_enum=False,
        length=16,
        values_callable=lambda enum_class: list(map(str, enum_class)),
    )


def _build_session_id_column() -> Column[str]:
    foreign_key = ForeignKey("sessions.id", ondelete="CASCADE")
    return Column("session_id", Text, foreign_key, primary_key=True)


sessions = Table(
    "sessions",
    metadata,
    Column("id", Text, primary_key=True),
    _build_required_column("owner", Text),
    _build_required_column("user_id", Text),
    _build_required_column("principal", Json(Principal)),
    _build_required_column("request", EncryptedJson(str)),
    _build_required_column("terms", EncryptedJson(SessionSettingsAndState)),
    Column("blueprint", EncryptedJson(ExecutionPlan)),
    Column("agent", Text),
    Column("ant", Text),
    Column("parent_step", Text),
    Column("parent_id", Text),
    Column("root_id", Text, ForeignKey("sessions.id", ondelete="CASCADE")),
    Column("thread_id", Text),
    _build_required_column("priority", Integer),
    _build_required_column("metadata", EncryptedJson(dict[str, JsonValue])),
    Column("idempotency_key", Text),
    Column("fingerprint", EncryptedJson(str)),
    Column("webhook", EncryptedJson(Webhook)),
    Column("schedule", Text),
    Column("scheduled_for", Double),
    Column("batch_id", Text),
    Column("custom_id", EncryptedJson(str)),
    Column("fields", EncryptedJson(dict[str, str])),
    _build_required_column("lane", Text),
    _build_required_column("status", _build_enum_type(SessionStatus)),
    Column("response", EncryptedJson(str)),
    Column("report", EncryptedJson(ValidationReport)),
    Column("error", EncryptedJson(ErrorInfo)),
    Column("cause", Text),
    _build_required_column("event_count", Integer),
    _build_required_column("steps_running", Integer),
    _build_required_column("busy_seconds", Double),
    _build_required_column("changed_at", Double),
    _build_required_column("created_at", Double),
    Column("started_at", Double),
    Column("finished_at", Double),
    CheckConstraint(
        "(finished_at IS NULL) = (status IN ('queued', 'running', 'waiting'))", name="finished"
    ),
    CheckConstraint("status <> 'completed' OR (response IS NOT NULL AND error IS NULL)", name="ok"),
)

steps = Table(
    "steps",
    metadata,
    _build_session_id_column(),
    Column("name", Text, primary_key=True),
    _build_required_column("kind", _build_enum_type(StepKind)),
    _build_required_column("position", Integer),
    _build_required_column("wave", Integer),
    _build_required_column("type", Text),
    _build_required_column("instruction", EncryptedJson(str)),
    _build_required_column("depends_on", Json(tuple[str, ...])),
    _build_required_column("mandatory", Boolean),
    _build_required_column("queue", Text),
    Column("only_tools", Json(tuple[str, ...])),
    Column("width", Integer),
    Column("item", EncryptedJson(str)),
    _build_required_column("state", _build_enum_type(StepState)),
    _build_required_column("fence", Integer),
    Column("worker_id", Text),
    _build_required_column("round", Integer),
    _build_required_column("failures", Integer),
    _build_required_column("rescues", Integer),
    _build_required_column("strikes", Integer),  # The consecutive crash count.
    Column("outage_since", Double),
    Column("due_at", Double),
    Column("sent_at", Double),
    Column("question", EncryptedJson(Question)),
    Column("output", EncryptedJson(str)),
    Column("error", EncryptedJson(ErrorInfo)),
    Column("started_at", Double),
    Column("finished_at", Double),
    CheckConstraint("state <> 'completed' OR output IS NOT NULL", name="has_output"),
)

journal = Table(
    "journal",
    metadata,
    _build_session_id_column(),
    Column("step", Text, primary_key=True),
    Column("key", Text, primary_key=True),
    _build_required_column("entry", EncryptedJson(JournalEntry)),
    Column("role", Text),
    Column("model", Text),
    Column("prompt_tokens", BigInteger),
    Column("completion_tokens", BigInteger),
    Column("cost_usd", Double),
    _build_required_column("created_at", Double),
)

files = Table(
    "files",
    metadata,
    _build_session_id_column(),
    Column("key", Text, primary_key=True),
    _build_required_column("info", EncryptedJson(FileInfo)),
    _build_required_column("content", EncryptedJson(Content)),
    Column("text", EncryptedJson(str)),
    _build_required_column("created_at", Double),
)

remote_tasks = Table(
    "remote_tasks",
    metadata,
    _build_session_id_column(),
    *(Column(name, Text, primary_key=True) for name in ("step", "agent", "task_id")),
)

events = Table(
    "events",
    metadata,
    _build_session_id_column(),
    Column("id", Integer, primary_key=True, autoincrement=False),
    _build_required_column("body", EncryptedJson(Event)),
)

# The admission queue: one row per user, priority and batch (`lane`) that has queued sessions, so
# that admission never scans the sessions.
lanes = Table(
    "lanes",
    metadata,
    Column("owner", Text, primary_key=True),
    Column("user_id", Text, primary_key=True),
    Column("priority", Integer, primary_key=True, autoincrement=False),
    Column("lane", Text, primary_key=True),
    _build_required_column("queued", Integer),
    _build_required_column("served_at", Double),  # When a session of this user was last admitted.
    _build_required_column("used_at", Double),  # When a session of this row was last admitted.
)

batches = Table(
    "batches",
    metadata,
    Column("id", Text, primary_key=True),
    _build_required_column("owner", Text),
    _build_required_column("user_id", Text),
    _build_required_column("principal", Json(Principal)),
    _build_required_column("order", EncryptedJson(BatchSubmitOptions)),
    _build_required_column("budget", Json(Budget)),
    Column("webhook", EncryptedJson(Webhook)),
    _build_required_column("total", Integer),
    Column("idempotency_key", Text),
    _build_required_column("fingerprint", EncryptedJson(str)),
    Column("schedule", Text),
    Column("scheduled_for", Double),
    _build_required_column("status", _build_enum_type(BatchStatus)),
    Column("error", EncryptedJson(ErrorInfo)),
    Column("plan_session_id", Text),
    Column("report_session_id", Text),
    _build_required_column("looked_at", Double),
    _build_required_column("judged_since", Double),
    _build_required_column("recovered_at", Double),
    Column("probe_at", Double),
    Column("retry_before", Double),
    _build_required_column("retry_all", Boolean),
    _build_required_column("created_at", Double),
    Column("finished_at", Double),
)

schedules = Table(
    "schedules",
    metadata,
    Column("name", Text, primary_key=True),
    _build_required_column("timing", EncryptedJson(ScheduleOptions)),
    Column("batch", EncryptedJson(ScheduledBatch)),
    _build_required_column("starts_a_batch", Boolean),
    _build_required_column("in_config", Boolean),
    _build_required_column("paused", Boolean),
    _build_required_column("next_at", Double),
    Column("pin", EncryptedJson(PinnedPlan)),
)

# Ticks outlive their schedule, so that a schedule recreated with the same name repeats no due time.
ticks = Table(
    "ticks",
    metadata,
    Column("schedule", Text, primary_key=True),
    Column("scheduled_for", Double, primary_key=True),
    _build_required_column("state", _build_enum_type(TickState)),
    _build_required_column("extra", Boolean),
    Column("error", EncryptedJson(ErrorInfo)),
    Column("session_id", Text),
    Column("batch_id", Text),
)

learned_types = Table(
    "learned_types",
    metadata,
    Column("name", Text, primary_key=True),
    _build_required_column("base", Text),
    _build_required_column("tools", Json(tuple[str, ...])),
    _build_required_column("state", _build_enum_type(DeltaState)),
    _build_required_column("changed_at", Double),
)

# One row per learned type and user whose session produced that type.
sightings = Table(
    "sightings",
    metadata,
    Column("name", Text, ForeignKey("learned_types.name", ondelete="CASCADE"), primary_key=True),
    Column("user_id", Text, primary_key=True),
    _build_required_column("seen_at", Double),
)


def _build_blueprint_key() -> list[Column[Any]]:
    name_columns = (Column(name, Text, primary_key=True) for name in ("user_id", "type"))
    return [*name_columns, Column("version", Integer, primary_key=True, autoincrement=False)]


blueprints = Table(
    "blueprints",
    metadata,
    *_build_blueprint_key(),
    _build_required_column("cause", Text),
    _build_required_column("created_at", Double),
)

# A learned lesson quotes its session, so pruning that session deletes it from every version.
lessons = Table(
    "lessons",
    metadata,
    *_build_blueprint_key(),
    Column("position", Integer, primary_key=True, autoincrement=False),
    _build_required_column("text", EncryptedJson(str)),
    Column("session_id", Text, ForeignKey("sessions.id", ondelete="CASCADE")),
    ForeignKeyConstraint(
        blueprints.primary_key.columns.keys(), list(blueprints.primary_key), ondelete="CASCADE"
    ),
)

# `place` is the partition from `FactScope.build_partition`. Deleting the session `kept_by` deletes
# the fact.
facts = Table(
    "facts",
    metadata,
    *(Column(name, Text, primary_key=True) for name in ("user_id", "id")),
    *(_build_required_column(name, Text) for name in ("first_id", "place", "agent", "session_id")),
    _build_required_column("scope", _build_enum_type(FactScope)),
    Column("thread_id", Text),
    Column("kept_by", Text, ForeignKey("sessions.id", ondelete="CASCADE")),
    _build_required_column("statement", EncryptedJson(Statement)),
    _build_required_column("since", Double),
    Column("until", Double),
)


def _build_fact_foreign_key() -> ForeignKeyConstraint:
    return ForeignKeyConstraint(["user_id", "fact_id"], list(facts.primary_key), ondelete="CASCADE")


fact_words = Table(
    "fact_words",
    metadata,
    *(Column(name, Text, primary_key=True) for name in ("digest", "fact_id")),
    *(_build_required_column(name, Text) for name in ("user_id", "place")),
    _build_fact_foreign_key(),
    sqlite_with_rowid=False,
)

fact_vectors = Table(
    "fact_vectors",
    metadata,
    *(Column(name, Text, primary_key=True) for name in ("user_id", "model", "fact_id")),
    _build_required_column("place", Text),
    *(_build_required_column(name, EncryptedJson(str)) for name in ("sketch", "vector")),
    _build_fact_foreign_key(),
)

ants = Table(
    "ants",
    metadata,
    Column("user_id", Text, primary_key=True),
    Column("name", Text, primary_key=True),
    _build_required_column("spec", EncryptedJson(AntSpec)),
    Column("hatched_by", Text, ForeignKey("sessions.id", ondelete="CASCADE")),
    _build_required_column("created_at", Double),
    Column("stopped_at", Double),
)

tokens = Table(
    "tokens",
    metadata,
    Column("digest", Text, primary_key=True),
    _build_required_column("id", Text),
    _build_required_column("user_id", Text),
    _build_required_column("scopes", Json(frozenset[Scope])),
    Column("requests_per_minute", Integer),
    _build_required_column("created_at", Double),
    Column("revoked_at", Double),
)

# Triggers reject every UPDATE and DELETE.
ledger = Table(
    "ledger",
    metadata,
    Column("id", Text, primary_key=True),
    _build_required_column("subject", Text),
    Column("user_id", Text),
    _build_required_column("act", Json(AuditEntry)),
)

outbox = Table(
    "outbox",
    metadata,
    Column("id", Text, primary_key=True),
    _build_required_column("subject", Text),
    _build_required_column("user_id", Text),
    _build_required_column("webhook", EncryptedJson(Webhook)),
    _build_required_column("body", EncryptedJson(str)),
    _build_required_column("attempts", Integer),
    _build_required_column("due_at", Double),
)

# Totals of the journal's model calls, updated on each write. Shards reduce row lock contention.
spending = Table(
    "spending",
    metadata,
    *(Column(name, Text, primary_key=True) for name in ("user_id", "day", "model", "schedule")),
    Column("batch_id", Text, primary_key=True),
    Column("shard", Integer, primary_key=True, autoincrement=False),
    *(
        _build_required_column(name, BigInteger)
        for name in ("calls", "prompt_tokens", "completion_tokens")
    ),
    _build_required_column("cost_usd", Double),
    _build_required_column("unpriced", BigInteger),
)

# Budget reservations: the maximum cost of each call in flight, counted only while its claim is
# valid.
holds = Table(
    "holds",
    metadata,
    _build_session_id_column(),
    Column("name", Text, primary_key=True),
    Column("fence", Integer, primary_key=True, autoincrement=False),
    Column("key", Text, primary_key=True),
    _build_required_column("user_id", Text),
    Column("batch_id", Text),
    _build_required_column("tokens", BigInteger),
    _build_required_column("usd", Double),
)

totals = Table(
    "totals",
    metadata,
    Column("series", Json(tuple[str, ...]), primary_key=True),
    _build_required_column("value", Double),
)

workers = Table(
    "workers",
    metadata,
    Column("id", Text, primary_key=True),
    _build_required_column("owner", Text),
    _build_required_column("queues", Json(list[str])),
    _build_required_column("concurrency", Integer),
    _build_required_column("draining", Boolean),
    _build_required_column("started_at", Double),
    _build_required_column("last_seen_at", Double),
)

# When maintenance last ran (`last_at`), and since when it has run without a gap (`steady_since`).
rounds = Table(
    "rounds",
    metadata,
    Column("owner", Text, primary_key=True),
    _build_required_column("last_at", Double),
    _build_required_column("steady_since", Double),
)

# Defined once, because a query uses a partial index only if it repeats the index's condition.
is_queued = sessions.c.status == SessionStatus.QUEUED
is_admitted = sessions.c.status == SessionStatus.RUNNING
_UNSUCCESSFUL_STATUSES = (SessionStatus.PARTIAL, SessionStatus.FAILED, SessionStatus.TIMED_OUT)
is_unsuccessful = or_(*(sessions.c.status == status for status in _UNSUCCESSFUL_STATUSES))
has_idempotency_key = sessions.c.idempotency_key.is_not(None)
is_item = sessions.c.custom_id.is_not(None)
is_root = sessions.c.root_id.is_(None)
is_open_child = and_(sessions.c.parent_step.is_not(None), sessions.c.finished_at.is_(None))
batch_has_idempotency_key = batches.c.idempotency_key.is_not(None)
batch_is_open = batches.c.finished_at.is_(None)
tick_is_open = or_(ticks.c.state == TickState.WAITING, ticks.c.state == TickState.RUNNING)
tick_did_not_run = or_(ticks.c.state == TickState.FAILED, ticks.c.state == TickState.MISSED)
fact_is_current = facts.c.until.is_(None)
is_waiting = steps.c.state == StepState.WAITING
is_awaiting = steps.c.state == StepState.AWAITING
is_pending = steps.c.state == StepState.PENDING
is_active = or_(steps.c.state == StepState.SENT, steps.c.state == StepState.RUNNING)


def _define_partial_index(
    name: str, condition: Any, *columns: Column[Any], unique: bool = False
) -> None:
    Index(name, *columns, unique=unique, postgresql_where=condition, sqlite_where=condition)


_session_columns = sessions.c
Index("sessions_by_user", _session_columns.user_id, _session_columns.id)
Index("sessions_by_status", _session_columns.status, _session_columns.id)
_define_partial_index(
    "sessions_by_key",
    has_idempotency_key,
    _session_columns.user_id,
    _session_columns.idempotency_key,
    unique=True,
)
_define_partial_index(
    "sessions_by_thread",
    _session_columns.thread_id.is_not(None),
    _session_columns.thread_id,
    _session_columns.user_id,
    _session_columns.id,
)
_define_partial_index(
    "sessions_by_batch",
    _session_columns.batch_id.is_not(None),
    _session_columns.batch_id,
    _session_columns.id,
)
_define_partial_index(
    "sessions_by_schedule",
    _session_columns.schedule.is_not(None),
    _session_columns.schedule,
    _session_columns.id,
)
_define_partial_index(
    "sessions_queued",
    is_queued,
    _session_columns.owner,
    _session_columns.user_id,
    _session_columns.priority,
    _session_columns.lane,
    _session_columns.id,
)
_define_partial_index(
    "sessions_failed",
    is_unsuccessful,
    _session_columns.id,
    _session_columns.user_id,
    _session_columns.finished_at,
)
_define_partial_index(
    "sessions_by_ant",
    _session_columns.ant.is_not(None),
    _session_columns.ant,
    _session_columns.user_id,
    _session_columns.id,
)
_define_partial_index(
    "children_by_parent",
    _session_columns.parent_id.is_not(None),
    _session_columns.parent_id,
    _session_columns.parent_step,
)
_define_partial_index(
    "children_by_root", _session_columns.root_id.is_not(None), _session_columns.root_id
)
_define_partial_index("children_open", is_open_child, _session_columns.id)
Index("ants_by_session", ants.c.hatched_by)
_define_partial_index("steps_awaiting", is_awaiting, steps.c.session_id)
_define_partial_index(
    "items_by_end",
    is_item,
    _session_columns.batch_id,
    _session_columns.finished_at,
    _session_columns.status,
)
_define_partial_index("steps_waiting", is_waiting, steps.c.session_id)
_define_partial_index(
    "steps_pending", is_pending, steps.c.session_id, steps.c.wave, steps.c.position
)
_define_partial_index("steps_active", is_active, steps.c.session_id, steps.c.name)
_define_partial_index("steps_due", steps.c.due_at.is_not(None), steps.c.due_at)
Index("lanes_in_turn", lanes.c.owner, lanes.c.priority.desc(), lanes.c.served_at)
Index("batches_by_user", batches.c.user_id, batches.c.id)
_define_partial_index(
    "batches_by_key",
    batch_has_idempotency_key,
    batches.c.user_id,
    batches.c.idempotency_key,
    unique=True,
)
_define_partial_index(
    "batches_by_schedule", batches.c.schedule.is_not(None), batches.c.schedule, batches.c.id
)
_define_partial_index("batches_open", batch_is_open, batches.c.owner)
_define_partial_index("ticks_open", tick_is_open, ticks.c.schedule, ticks.c.scheduled_for)
_define_partial_index("ticks_not_run", tick_did_not_run, ticks.c.schedule, ticks.c.scheduled_for)
Index("ledger_by_subject", ledger.c.subject, ledger.c.id)
Index("ledger_by_user", ledger.c.user_id, ledger.c.id)
Index("lessons_by_session", lessons.c.session_id)
# Each index has a distinct first column, so the planner cannot choose it for another index's query.
_fact_columns = facts.c
Index("facts_by_first", _fact_columns.first_id, _fact_columns.user_id, _fact_columns.id)
Index("facts_by_place", _fact_columns.place, _fact_columns.user_id, _fact_columns.id)
Index("facts_by_thread", _fact_columns.thread_id, _fact_columns.user_id, _fact_columns.id)
Index("facts_by_session", _fact_columns.kept_by)
Index("words_by_fact", fact_words.c.user_id, fact_words.c.fact_id)
Index("vectors_by_fact", fact_vectors.c.fact_id, fact_vectors.c.user_id)
Index("outbox_by_time", outbox.c.due_at)
Index("spending_by_batch", spending.c.batch_id)
Index("spending_by_day", spending.c.day)
