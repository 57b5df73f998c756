"""Runs the reference job on Cortex Worker and its peers alternately; prints medians and ratios.

The peers are installed on first use, with micromamba.
"""

import argparse
import json
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Column, Table

from benchmarks import REFERENCE_PLAN, chart
from benchmarks.peers.systems import SYSTEMS
from benchmarks.timing import measure_median_ms
from harness.model import build_tool_call
from harness.servers import get_cpu_seconds

TRANSPORTS = ("direct", "litellm")
CLIENT_COUNT, MODEL_CALLS_PER_SESSION, TOOL_CALLS_PER_SESSION = 25, 13, 4
ANSWER_TEXT = " ".join(
    f"In week {week}, the northern stores sold {week + 10}% more than a year ago, and returns fell."
    for week in range(1, 14)
)


def configure_model(model):
    def respond_to_task(call):
        should_call_tool = call.task.startswith("look") and not call.results
        return build_tool_call("read", key=call.task) if should_call_tool else ANSWER_TEXT

    model.plan = REFERENCE_PLAN
    model.set_response("task", respond_to_task)
    model.set_response("synthesis", ANSWER_TEXT)


@contextmanager
def verify_call_counts(system, session_count):
    """Exit unless `system` makes exactly the expected calls, so that all do the same work."""
    system.model.calls.clear()
    system.tools.calls.clear()
    yield
    call_counts = len(system.model.calls), len(system.tools.calls)
    if call_counts != (
        MODEL_CALLS_PER_SESSION * session_count,
        TOOL_CALLS_PER_SESSION * session_count,
    ):
        sys.exit(
            f"{system.label}: {call_counts[0]} model and {call_counts[1]} tool calls "
            f"in {session_count} sessions"
        )


def run_session(system):
    if (answer := system.run_session()) != ANSWER_TEXT:
        sys.exit(f"{system.label} answered {answer!r}")


def measure_cpu_ms(system, session_count):
    with verify_call_counts(system, session_count), ThreadPoolExecutor(CLIENT_COUNT) as pool:
        cpu_before = get_cpu_seconds(system.processes)
        list(pool.map(run_session, [system] * session_count))
        time.sleep(0.1)  # Include the work that a system does just after it responds.
        return 1000 * (get_cpu_seconds(system.processes) - cpu_before) / session_count


def measure_latency_ms(system, session_count):
    with verify_call_counts(system, session_count):
        return measure_median_ms(lambda: run_session(system), session_count)


def run_rounds(transport, options):
    with ExitStack() as stack:
        systems, rounds = {}, {name: [] for name in options.systems}
        for name in rounds:
            systems[name] = SYSTEMS[name](stack, transport, options.environments.resolve())
            configure_model(systems[name].model)
            measure_cpu_ms(systems[name], 2 * CLIENT_COUNT)  # Warm-up.
        for _ in range(options.rounds):
            for name, system in systems.items():
                cpu, latency = (
                    measure_cpu_ms(system, options.sessions),
                    measure_latency_ms(system, options.singles),
                )
                rounds[name].append({"cpu_ms": round(cpu, 1), "latency_ms": round(latency, 1)})
                print(transport, name, rounds[name][-1], file=sys.stderr)
    return rounds


def summarize_rounds(rounds):
    results = {name: {"label": SYSTEMS[name].label} for name in rounds}
    for metric in ("cpu", "latency"):
        samples = {
            name: [round_result[f"{metric}_ms"] for round_result in rounds[name]] for name in rounds
        }
        for name, row in results.items():
            median = statistics.median(samples[name])
            row |= {f"{metric}_ms": round(median, 1), f"{metric}_rounds": samples[name]}
            if "cortex" in samples:
                row[f"{metric}_ratio"] = round(statistics.median(samples["cortex"]) / median, 2)
    return results


def build_table(transport, results):
    def format_cells(row, metric):
        samples, ratio = row[f"{metric}_rounds"], row.get(f"{metric}_ratio", "")
        return f"{row[f'{metric}_ms']:.1f} ({min(samples):.0f}-{max(samples):.0f})", str(ratio)

    headings = ("CPU ms a session", "Ours/it", "Latency ms", "Ours/it")
    table = Table(
        transport, *(Column(heading, justify="right") for heading in headings), box=box.MARKDOWN
    )
    for row in results.values():
        table.add_row(row["label"], *format_cells(row, "cpu"), *format_cells(row, "latency"))
    return table


def parse_positive_int(text):
    if (number := int(text)) < 1:
        raise ValueError(text)
    return number


def main():
    parser = argparse.ArgumentParser(
        "python -m benchmarks.compare",
        description=__doc__,
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add_argument = parser.add_argument
    add_argument(
        "--systems", nargs="+", choices=SYSTEMS, default=list(SYSTEMS), help="systems to run"
    )
    add_argument(
        "--transports",
        nargs="+",
        choices=TRANSPORTS,
        default=TRANSPORTS,
        help="transports for model calls",
    )
    add_argument("--rounds", type=parse_positive_int, default=3, help="rounds per system")
    add_argument(
        "--sessions",
        type=parse_positive_int,
        default=100,
        help=f"sessions per round for measuring CPU, {CLIENT_COUNT} at a time",
    )
    add_argument(
        "--singles",
        type=parse_positive_int,
        default=15,
        help="sessions per round for measuring latency, one at a time",
    )
    add_argument(
        "--environments",
        type=Path,
        default=".peers",
        help="directory in which the peers are installed",
    )
    add_argument("--json", action="store_true", help="print JSON instead of tables")
    add_argument(
        "--chart", type=Path, metavar="SVG", help="write a chart of the CPU results to this file"
    )
    options = parser.parse_args()

    results = {
        transport: summarize_rounds(run_rounds(transport, options))
        for transport in options.transports
    }
    if options.json:
        print(json.dumps(results, indent=2))
    else:
        Console(width=100).print(*(build_table(*item) for item in results.items()))
    if options.chart:
        options.chart.write_text(chart.render_svg(results))


if __name__ == "__main__":
    main()
