"""The `learning` and `blueprint` sections: what later sessions learn from finished sessions."""

from pydantic import Field

from cortex_worker.config.section import Section
from cortex_worker.models.learning import Confidence


class Learning(Section):
    enabled: bool = False
    """Sessions stage learned task types, and the planner can use the applied types."""
    validation_threshold: float = Field(default=0.75, ge=0, le=1)
    """Nothing is learned from a session with a lower validation score."""
    complexity_threshold: float = Field(default=0.6, ge=0, le=1)
    """No task type is staged from a session with a lower complexity score, which is based on its
    numbers of tasks, waves and tools."""
    auto_apply_delta: bool = False
    """Applies a staged task type without review once it reaches `auto_apply_min_confidence`."""
    auto_apply_min_confidence: Confidence = "medium"
    """The confidence required by `auto_apply_delta`. `medium` is 3 distinct principals, and `high`
    is 5."""


class Blueprints(Section):
    enabled: bool = False
    """Task types store lessons. A task type's own `blueprint` key overrides this default."""
    auto_update: bool = True
    """A mistake that a task corrected becomes a lesson for the same user."""
