"""Task handlers. Each handler reads the outputs of its dependencies from `ctx.deps`."""

import calendar
import json
import re
from collections import Counter
from datetime import datetime
from pathlib import Path

LOG_ENTRY_PATTERN = re.compile(
    r"^Commit: \w{40,}\nAuthor: (.*)\nDate: (.*)\nMessage: (.*)", re.MULTILINE
)


def commits(ctx):
    entries = LOG_ENTRY_PATTERN.findall(ctx.deps["log"])
    return [
        {"author": author, "date": date, "subject": subject} for author, date, subject in entries
    ]


def authors(ctx):
    return Counter(commit["author"] for commit in json.loads(ctx.deps["commits"])).most_common()


def activity(ctx):
    times = [datetime.fromisoformat(commit["date"]) for commit in json.loads(ctx.deps["commits"])]
    weekdays = Counter(time.weekday() for time in times)
    return {
        "first": min(times).date(),
        "last": max(times).date(),
        "weekdays": {name: weekdays[day] for day, name in enumerate(calendar.day_abbr)},
    }


def report(ctx):
    history, author_counts, summary = (
        json.loads(ctx.deps[task_id]) for task_id in ("commits", "authors", "activity")
    )
    return "\n".join(
        [
            f"# {escape_markdown(Path(ctx.request).resolve().name)}",
            "",
            f"Commits read: {len(history)}, from {summary['first']} to {summary['last']}. "
            f"Authors: {len(author_counts)}. Branches: {len(ctx.deps['branches'].splitlines())}.",
            *format_table("Author", author_counts[:10]),
            *format_table("Weekday", summary["weekdays"].items()),
            "",
            "## Latest commits",
            "",
            *(f"- {escape_markdown(commit['subject'])}" for commit in history[:5]),
        ]
    )


def format_table(heading, counts):
    rows = (f"| {escape_markdown(name)} | {count} |" for name, count in counts)
    return ["", f"| {heading} | Commits |", "|---|--:|", *rows]


def escape_markdown(text):
    return re.sub(r"[\\`*_\[\]<>|]", r"\\\g<0>", text)
