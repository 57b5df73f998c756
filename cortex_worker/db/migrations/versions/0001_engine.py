"""The first schema."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None


def _where(condition: str) -> dict[str, Any]:
    return {"postgresql_where": sa.text(condition), "sqlite_where": sa.text(condition)}


def _make_append_only(table: str) -> None:
    refusal = f"'the {table} is append-only'"
    if op.get_context().dialect.name == "sqlite":
        body = f"BEGIN SELECT RAISE(ABORT, {refusal}); END"
    else:
        op.execute(
            f"CREATE FUNCTION keep_{table}() RETURNS trigger LANGUAGE plpgsql "
            f"AS $$ BEGIN RAISE EXCEPTION {refusal}; END $$"
        )
        body = f"EXECUTE FUNCTION keep_{table}()"
    for change in ("update", "delete"):
        op.execute(
            f"CREATE TRIGGER {table}_{change} BEFORE {change} ON {table} FOR EACH ROW {body}"
        )


def _add_memory() -> None:
    def texts(*names: str) -> list[sa.Column[str]]:
        return [sa.Column(name, sa.Text(), nullable=False) for name in names]

    def of_a_fact() -> sa.ForeignKeyConstraint:
        fact = ["facts.user_id", "facts.id"]
        return sa.ForeignKeyConstraint(["user_id", "fact_id"], fact, ondelete="CASCADE")

    op.create_table(
        "facts",
        *texts("user_id", "id", "first_id", "place", "agent", "session_id"),
        sa.Column("scope", sa.String(16), nullable=False),
        sa.Column("thread_id", sa.Text()),
        sa.Column("kept_by", sa.Text()),
        sa.Column("statement", sa.Text(), nullable=False),
        sa.Column("since", sa.Double(), nullable=False),
        sa.Column("until", sa.Double()),
        sa.ForeignKeyConstraint(["kept_by"], ["sessions.id"], ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("user_id", "id"),
    )
    op.create_index("facts_by_first", "facts", ["first_id", "user_id", "id"])
    op.create_index("facts_by_place", "facts", ["place", "user_id", "id"])
    op.create_index("facts_by_thread", "facts", ["thread_id", "user_id", "id"])
    op.create_index("facts_by_session", "facts", ["kept_by"])
    op.create_table(
        "fact_words",
        *texts("digest", "fact_id", "user_id", "place"),
        of_a_fact(),
        sa.PrimaryKeyConstraint("digest", "fact_id"),
        sqlite_with_rowid=False,
    )
    op.create_index("words_by_fact", "fact_words", ["user_id", "fact_id"])
    op.create_table(
        "fact_vectors",
        *texts("user_id", "model", "fact_id", "place", "sketch", "vector"),
        of_a_fact(),
        sa.PrimaryKeyConstraint("user_id", "model", "fact_id"),
    )
    op.create_index("vectors_by_fact", "fact_vectors", ["fact_id", "user_id"])


def upgrade() -> None:
    op.create_table(
        "batches",
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("owner", sa.Text(), nullable=False),
        sa.Column("user_id", sa.Text(), nullable=False),
        sa.Column("principal", sa.Text(), nullable=False),
        sa.Column("order", sa.Text(), nullable=False),
        sa.Column("budget", sa.Text(), nullable=False),
        sa.Column("webhook", sa.Text()),
        sa.Column("total", sa.Integer(), nullable=False),
        sa.Column("idempotency_key", sa.Text()),
        sa.Column("fingerprint", sa.Text(), nullable=False),
        sa.Column("schedule", sa.Text()),
        sa.Column("scheduled_for", sa.Double()),
        sa.Column("status", sa.String(16), nullable=False),
        sa.Column("error", sa.Text()),
        sa.Column("plan_session_id", sa.Text()),
        sa.Column("report_session_id", sa.Text()),
        sa.Column("looked_at", sa.Double(), nullable=False),
        sa.Column("judged_since", sa.Double(), nullable=False),
        sa.Column("recovered_at", sa.Double(), nullable=False),
        sa.Column("probe_at", sa.Double()),
        sa.Column("retry_before", sa.Double()),
        sa.Column("retry_all", sa.Boolean(), nullable=False),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.Column("finished_at", sa.Double()),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_index(
        "batches_by_key",
        "batches",
        ["user_id", "idempotency_key"],
        unique=True,
        **_where("idempotency_key IS NOT NULL"),
    )
    op.create_index(
        "batches_by_schedule", "batches", ["schedule", "id"], **_where("schedule IS NOT NULL")
    )
    op.create_index("batches_by_user", "batches", ["user_id", "id"])
    op.create_index("batches_open", "batches", ["owner"], **_where("finished_at IS NULL"))
    op.create_table(
        "lanes",
        sa.Column("owner", sa.Text(), nullable=False),
        sa.Column("user_id", sa.Text(), nullable=False),
        sa.Column("priority", sa.Integer(), autoincrement=False, nullable=False),
        sa.Column("lane", sa.Text(), nullable=False),
        sa.Column("queued", sa.Integer(), nullable=False),
        sa.Column("served_at", sa.Double(), nullable=False),
        sa.Column("used_at", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("owner", "user_id", "priority", "lane"),
    )
    op.create_index(
        "lanes_in_turn", "lanes", ["owner", sa.literal_column("priority DESC"), "served_at"]
    )
    op.create_table(
        "ledger",
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("subject", sa.Text(), nullable=False),
        sa.Column("user_id", sa.Text()),
        sa.Column("act", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_index("ledger_by_subject", "ledger", ["subject", "id"])
    op.create_index("ledger_by_user", "ledger", ["user_id", "id"])
    op.create_table(
        "outbox",
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("subject", sa.Text(), nullable=False),
        sa.Column("user_id", sa.Text(), nullable=False),
        sa.Column("webhook", sa.Text(), nullable=False),
        sa.Column("body", sa.Text(), nullable=False),
        sa.Column("attempts", sa.Integer(), nullable=False),
        sa.Column("due_at", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_index("outbox_by_time", "outbox", ["due_at"])
    op.create_table(
        "rounds",
        sa.Column("owner", sa.Text(), nullable=False),
        sa.Column("last_at", sa.Double(), nullable=False),
        sa.Column("steady_since", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("owner"),
    )
    op.create_table(
        "schedules",
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("timing", sa.Text(), nullable=False),
        sa.Column("batch", sa.Text()),
        sa.Column("starts_a_batch", sa.Boolean(), nullable=False),
        sa.Column("in_config", sa.Boolean(), nullable=False),
        sa.Column("paused", sa.Boolean(), nullable=False),
        sa.Column("next_at", sa.Double(), nullable=False),
        sa.Column("pin", sa.Text()),
        sa.PrimaryKeyConstraint("name"),
    )
    op.create_table(
        "sessions",
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("owner", sa.Text(), nullable=False),
        sa.Column("user_id", sa.Text(), nullable=False),
        sa.Column("principal", sa.Text(), nullable=False),
        sa.Column("request", sa.Text(), nullable=False),
        sa.Column("terms", sa.Text(), nullable=False),
        sa.Column("blueprint", sa.Text()),
        sa.Column("agent", sa.Text()),
        sa.Column("ant", sa.Text()),
        sa.Column("parent_step", sa.Text()),
        sa.Column("parent_id", sa.Text()),
        sa.Column("root_id", sa.Text(), sa.ForeignKey("sessions.id", ondelete="CASCADE")),
        sa.Column("thread_id", sa.Text()),
        sa.Column("priority", sa.Integer(), nullable=False),
        sa.Column("metadata", sa.Text(), nullable=False),
        sa.Column("idempotency_key", sa.Text()),
        sa.Column("fingerprint", sa.Text()),
        sa.Column("webhook", sa.Text()),
        sa.Column("schedule", sa.Text()),
        sa.Column("scheduled_for", sa.Double()),
        sa.Column("batch_id", sa.Text()),
        sa.Column("custom_id", sa.Text()),
        sa.Column("fields", sa.Text()),
        sa.Column("lane", sa.Text(), nullable=False),
        sa.Column("status", sa.String(16), nullable=False),
        sa.Column("response", sa.Text()),
        sa.Column("report", sa.Text()),
        sa.Column("error", sa.Text()),
        sa.Column("cause", sa.Text()),
        sa.Column("event_count", sa.Integer(), nullable=False),
        sa.Column("steps_running", sa.Integer(), nullable=False),
        sa.Column("busy_seconds", sa.Double(), nullable=False),
        sa.Column("changed_at", sa.Double(), nullable=False),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.Column("started_at", sa.Double()),
        sa.Column("finished_at", sa.Double()),
        sa.CheckConstraint(
            "(finished_at IS NULL) = (status IN ('queued', 'running', 'waiting'))", name="finished"
        ),
        sa.CheckConstraint(
            "status <> 'completed' OR (response IS NOT NULL AND error IS NULL)", name="ok"
        ),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_index(
        "items_by_end",
        "sessions",
        ["batch_id", "finished_at", "status"],
        **_where("custom_id IS NOT NULL"),
    )
    op.create_index(
        "sessions_by_batch", "sessions", ["batch_id", "id"], **_where("batch_id IS NOT NULL")
    )
    op.create_index(
        "sessions_by_key",
        "sessions",
        ["user_id", "idempotency_key"],
        unique=True,
        **_where("idempotency_key IS NOT NULL"),
    )
    op.create_index(
        "sessions_by_schedule", "sessions", ["schedule", "id"], **_where("schedule IS NOT NULL")
    )
    op.create_index("sessions_by_status", "sessions", ["status", "id"])
    op.create_index(
        "sessions_by_thread",
        "sessions",
        ["thread_id", "user_id", "id"],
        **_where("thread_id IS NOT NULL"),
    )
    op.create_index(
        "sessions_failed",
        "sessions",
        ["id", "user_id", "finished_at"],
        **_where("status = 'partial' OR status = 'failed' OR status = 'timed_out'"),
    )
    op.create_index(
        "sessions_by_ant", "sessions", ["ant", "user_id", "id"], **_where("ant IS NOT NULL")
    )
    op.create_index(
        "children_by_parent",
        "sessions",
        ["parent_id", "parent_step"],
        **_where("parent_id IS NOT NULL"),
    )
    op.create_index("children_by_root", "sessions", ["root_id"], **_where("root_id IS NOT NULL"))
    op.create_index(
        "children_open",
        "sessions",
        ["id"],
        **_where("parent_step IS NOT NULL AND finished_at IS NULL"),
    )
    op.create_table(
        "ants",
        sa.Column("user_id", sa.Text(), nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("spec", sa.Text(), nullable=False),
        sa.Column("hatched_by", sa.Text(), sa.ForeignKey("sessions.id", ondelete="CASCADE")),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.Column("stopped_at", sa.Double()),
        sa.PrimaryKeyConstraint("user_id", "name"),
    )
    op.create_index("ants_by_session", "ants", ["hatched_by"])
    op.create_index("sessions_by_user", "sessions", ["user_id", "id"])
    op.create_index(
        "sessions_queued",
        "sessions",
        ["owner", "user_id", "priority", "lane", "id"],
        **_where("status = 'queued'"),
    )
    op.create_table(
        "spending",
        sa.Column("user_id", sa.Text(), nullable=False),
        sa.Column("day", sa.Text(), nullable=False),
        sa.Column("model", sa.Text(), nullable=False),
        sa.Column("schedule", sa.Text(), nullable=False),
        sa.Column("batch_id", sa.Text(), nullable=False),
        sa.Column("shard", sa.Integer(), autoincrement=False, nullable=False),
        sa.Column("calls", sa.BigInteger(), nullable=False),
        sa.Column("prompt_tokens", sa.BigInteger(), nullable=False),
        sa.Column("completion_tokens", sa.BigInteger(), nullable=False),
        sa.Column("cost_usd", sa.Double(), nullable=False),
        sa.Column("unpriced", sa.BigInteger(), nullable=False),
        sa.PrimaryKeyConstraint("user_id", "day", "model", "schedule", "batch_id", "shard"),
    )
    op.create_index("spending_by_batch", "spending", ["batch_id"])
    op.create_index("spending_by_day", "spending", ["day"])
    op.create_table(
        "ticks",
        sa.Column("schedule", sa.Text(), nullable=False),
        sa.Column("scheduled_for", sa.Double(), nullable=False),
        sa.Column("state", sa.String(16), nullable=False),
        sa.Column("extra", sa.Boolean(), nullable=False),
        sa.Column("error", sa.Text()),
        sa.Column("session_id", sa.Text()),
        sa.Column("batch_id", sa.Text()),
        sa.PrimaryKeyConstraint("schedule", "scheduled_for"),
    )
    op.create_index(
        "ticks_not_run",
        "ticks",
        ["schedule", "scheduled_for"],
        **_where("state = 'failed' OR state = 'missed'"),
    )
    op.create_index(
        "ticks_open",
        "ticks",
        ["schedule", "scheduled_for"],
        **_where("state = 'waiting' OR state = 'running'"),
    )
    op.create_table(
        "tokens",
        sa.Column("digest", sa.Text(), nullable=False),
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("user_id", sa.Text(), nullable=False),
        sa.Column("scopes", sa.Text(), nullable=False),
        sa.Column("requests_per_minute", sa.Integer()),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.Column("revoked_at", sa.Double()),
        sa.PrimaryKeyConstraint("digest"),
    )
    op.create_table(
        "totals",
        sa.Column("series", sa.Text(), nullable=False),
        sa.Column("value", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("series"),
    )
    op.create_table(
        "workers",
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("owner", sa.Text(), nullable=False),
        sa.Column("queues", sa.Text(), nullable=False),
        sa.Column("concurrency", sa.Integer(), nullable=False),
        sa.Column("draining", sa.Boolean(), nullable=False),
        sa.Column("started_at", sa.Double(), nullable=False),
        sa.Column("last_seen_at", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_table(
        "events",
        sa.Column("session_id", sa.Text(), nullable=False),
        sa.Column("id", sa.Integer(), autoincrement=False, nullable=False),
        sa.Column("body", sa.Text(), nullable=False),
        sa.ForeignKeyConstraint(["session_id"], ["sessions.id"], ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("session_id", "id"),
    )
    op.create_table(
        "files",
        sa.Column("session_id", sa.Text(), nullable=False),
        sa.Column("key", sa.Text(), nullable=False),
        sa.Column("info", sa.Text(), nullable=False),
        sa.Column("content", sa.Text(), nullable=False),
        sa.Column("text", sa.Text()),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.ForeignKeyConstraint(["session_id"], ["sessions.id"], ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("session_id", "key"),
    )
    op.create_table(
        "remote_tasks",
        sa.Column("session_id", sa.Text(), nullable=False),
        sa.Column("step", sa.Text(), nullable=False),
        sa.Column("agent", sa.Text(), nullable=False),
        sa.Column("task_id", sa.Text(), nullable=False),
        sa.ForeignKeyConstraint(["session_id"], ["sessions.id"], ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("session_id", "step", "agent", "task_id"),
    )
    op.create_table(
        "holds",
        sa.Column("session_id", sa.Text(), nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("fence", sa.Integer(), autoincrement=False, nullable=False),
        sa.Column("key", sa.Text(), nullable=False),
        sa.Column("user_id", sa.Text(), nullable=False),
        sa.Column("batch_id", sa.Text()),
        sa.Column("tokens", sa.BigInteger(), nullable=False),
        sa.Column("usd", sa.Double(), nullable=False),
        sa.ForeignKeyConstraint(["session_id"], ["sessions.id"], ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("session_id", "name", "fence", "key"),
    )
    op.create_table(
        "journal",
        sa.Column("session_id", sa.Text(), nullable=False),
        sa.Column("step", sa.Text(), nullable=False),
        sa.Column("key", sa.Text(), nullable=False),
        sa.Column("entry", sa.Text(), nullable=False),
        sa.Column("role", sa.Text()),
        sa.Column("model", sa.Text()),
        sa.Column("prompt_tokens", sa.BigInteger()),
        sa.Column("completion_tokens", sa.BigInteger()),
        sa.Column("cost_usd", sa.Double()),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.ForeignKeyConstraint(["session_id"], ["sessions.id"], ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("session_id", "step", "key"),
    )
    op.create_table(
        "steps",
        sa.Column("session_id", sa.Text(), nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("kind", sa.String(16), nullable=False),
        sa.Column("position", sa.Integer(), nullable=False),
        sa.Column("wave", sa.Integer(), nullable=False),
        sa.Column("type", sa.Text(), nullable=False),
        sa.Column("instruction", sa.Text(), nullable=False),
        sa.Column("depends_on", sa.Text(), nullable=False),
        sa.Column("mandatory", sa.Boolean(), nullable=False),
        sa.Column("queue", sa.Text(), nullable=False),
        sa.Column("only_tools", sa.Text()),
        sa.Column("width", sa.Integer()),
        sa.Column("item", sa.Text()),
        sa.Column("state", sa.String(16), nullable=False),
        sa.Column("fence", sa.Integer(), nullable=False),
        sa.Column("worker_id", sa.Text()),
        sa.Column("round", sa.Integer(), nullable=False),
        sa.Column("failures", sa.Integer(), nullable=False),
        sa.Column("rescues", sa.Integer(), nullable=False),
        sa.Column("strikes", sa.Integer(), nullable=False),
        sa.Column("outage_since", sa.Double()),
        sa.Column("due_at", sa.Double()),
        sa.Column("sent_at", sa.Double()),
        sa.Column("question", sa.Text()),
        sa.Column("output", sa.Text()),
        sa.Column("error", sa.Text()),
        sa.Column("started_at", sa.Double()),
        sa.Column("finished_at", sa.Double()),
        sa.CheckConstraint("state <> 'completed' OR output IS NOT NULL", name="has_output"),
        sa.ForeignKeyConstraint(["session_id"], ["sessions.id"], ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("session_id", "name"),
    )
    op.create_index(
        "steps_active",
        "steps",
        ["session_id", "name"],
        **_where("state = 'sent' OR state = 'running'"),
    )
    op.create_index("steps_due", "steps", ["due_at"], **_where("due_at IS NOT NULL"))
    op.create_index(
        "steps_pending", "steps", ["session_id", "wave", "position"], **_where("state = 'pending'")
    )
    op.create_index("steps_awaiting", "steps", ["session_id"], **_where("state = 'awaiting'"))
    op.create_index("steps_waiting", "steps", ["session_id"], **_where("state = 'waiting'"))
    op.create_table(
        "learned_types",
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("base", sa.Text(), nullable=False),
        sa.Column("tools", sa.Text(), nullable=False),
        sa.Column("state", sa.String(16), nullable=False),
        sa.Column("changed_at", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("name"),
    )
    op.create_table(
        "sightings",
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("user_id", sa.Text(), nullable=False),
        sa.Column("seen_at", sa.Double(), nullable=False),
        sa.ForeignKeyConstraint(["name"], ["learned_types.name"], ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("name", "user_id"),
    )
    op.create_table(
        "blueprints",
        sa.Column("user_id", sa.Text(), nullable=False),
        sa.Column("type", sa.Text(), nullable=False),
        sa.Column("version", sa.Integer(), autoincrement=False, nullable=False),
        sa.Column("cause", sa.Text(), nullable=False),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("user_id", "type", "version"),
    )
    op.create_table(
        "lessons",
        sa.Column("user_id", sa.Text(), nullable=False),
        sa.Column("type", sa.Text(), nullable=False),
        sa.Column("version", sa.Integer(), autoincrement=False, nullable=False),
        sa.Column("position", sa.Integer(), autoincrement=False, nullable=False),
        sa.Column("text", sa.Text(), nullable=False),
        sa.Column("session_id", sa.Text()),
        sa.ForeignKeyConstraint(["session_id"], ["sessions.id"], ondelete="CASCADE"),
        sa.ForeignKeyConstraint(
            ["user_id", "type", "version"],
            ["blueprints.user_id", "blueprints.type", "blueprints.version"],
            ondelete="CASCADE",
        ),
        sa.PrimaryKeyConstraint("user_id", "type", "version", "position"),
    )
    op.create_index("lessons_by_session", "lessons", ["session_id"])
    _add_memory()
    _make_append_only("ledger")
