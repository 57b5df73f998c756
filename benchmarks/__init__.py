"""Each module prints its results as JSON. Run one at a time: python -m benchmarks.NAME"""

from harness.model import build_task

# 13 model calls, including the planner, synthesis and validation, and 4 tool calls.
REFERENCE_PLAN = [
    *(build_task(f"look{index}", instruction="Call read.") for index in range(4)),
    build_task("left", "look0", "look1"),
    build_task("right", "look2", "look3"),
]
