"""In-memory metrics, which maintenance adds to the fleet's totals in the database.

One endpoint therefore serves the whole fleet's metrics, and they survive the removal of workers.
"""

import math
from collections import defaultdict
from typing import NamedTuple

BUCKETS = (0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 900, math.inf)


class Metric(NamedTuple):
    """A metric definition.

    Label values come from the config or a fixed set, never from a caller.
    """

    name: str
    help: str
    labels: tuple[str, ...] = ()


SESSIONS = Metric("cortex_sessions_finished", "Sessions that ended.", ("status",))
STEPS = Metric("cortex_steps", "Step claims, by outcome.", ("step", "outcome"))
RESCUES = Metric("cortex_rescues", "Steps recovered from lost workers.")
MODEL_CALLS = Metric("cortex_model_calls", "Model calls that returned a reply.", ("model", "role"))
TOKENS = Metric("cortex_tokens", "Tokens used by model calls.", ("model", "direction"))
COST = Metric("cortex_cost_usd", "Cost of model calls with a known price.", ("model",))
LIMIT_WAITS = Metric("cortex_limit_wait_seconds", "Wait time for rate limits, 429s and budgets.")
TOOL_CALLS = Metric("cortex_tool_calls", "Tool calls that ended.", ("server", "outcome"))
TICKS = Metric("cortex_schedule_unrun_ticks", "Due times with no run.", ("schedule", "state"))
COUNTERS = (SESSIONS, STEPS, RESCUES, MODEL_CALLS, TOKENS, COST, LIMIT_WAITS, TOOL_CALLS, TICKS)
STEP_SECONDS = Metric("cortex_step_seconds", "Duration of a step claim.", ("step",))

# The metric name, the label values and, for a histogram, the bucket or `sum`.
Series = tuple[str, ...]


class Meter:
    def __init__(self) -> None:
        self.counts: defaultdict[Series, float] = defaultdict(float)

    def add(self, metric: Metric, *labels: str, amount: float = 1) -> None:
        self.counts[metric.name, *labels] += amount

    def observe(self, metric: Metric, seconds: float, *labels: str) -> None:
        self.add(metric, *labels, str(next(bound for bound in BUCKETS if seconds <= bound)))
        self.add(metric, *labels, "sum", amount=seconds)
