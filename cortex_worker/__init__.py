"""A distributed task queue for AI agents. The public names are lazy imports, as some are slow."""

lazy from cortex_worker.agents.tasks.handlers import TaskContext
lazy from cortex_worker.base.errors import ConfigError, CortexError, ToolFailed
lazy from cortex_worker.config.builder import CortexBuilder
lazy from cortex_worker.config.functions import idempotent
lazy from cortex_worker.config.schema import CortexConfig
lazy from cortex_worker.library.engine_host import SessionResult
lazy from cortex_worker.library.framework import CortexFramework
lazy from cortex_worker.models.budgets import Budget
lazy from cortex_worker.models.events import (
    ClarificationEvent,
    ErrorEvent,
    Event,
    EventType,
    FileOutputEvent,
    IntentClassifiedEvent,
    LearningEvent,
    ResultEvent,
    SessionEndEvent,
    SessionStartEvent,
    SessionTokenUsageEvent,
    StatusEvent,
    TaskBlueprintEvent,
    TaskCompleteEvent,
    TaskStartEvent,
    TaskToolCallEvent,
    WorkspaceEvent,
)
lazy from cortex_worker.models.files import File
lazy from cortex_worker.models.identity import Principal
lazy from cortex_worker.models.states import SessionStatus

__all__ = [
    "Budget", "ClarificationEvent", "ConfigError", "CortexBuilder", "CortexConfig", "CortexError",
    "CortexFramework", "ErrorEvent", "Event", "EventType", "File", "FileOutputEvent",
    "IntentClassifiedEvent", "LearningEvent", "Principal", "ResultEvent", "SessionEndEvent",
    "SessionResult", "SessionStartEvent", "SessionStatus", "SessionTokenUsageEvent", "StatusEvent",
    "TaskBlueprintEvent", "TaskCompleteEvent", "TaskContext", "TaskStartEvent", "TaskToolCallEvent",
    "ToolFailed", "WorkspaceEvent", "idempotent",
]  # fmt: skip
