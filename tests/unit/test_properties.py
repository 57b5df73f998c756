import json
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cortex_worker.base.errors import InvalidPlan
from cortex_worker.base.text import (
    allocate_fair_shares,
    count_bytes,
    extract_json_objects,
    replace_lone_surrogates,
    split_into_pages,
)
from cortex_worker.config.task_types import TaskType
from cortex_worker.models.answer import Scores, build_validation_report
from cortex_worker.models.plan import Plan, check_plan
from cortex_worker.sessions.fairness import AdmissionQueue, allocate_round_robin
from harness.model import build_task

TASK_TYPES = {"work": TaskType(name="work")}


@st.composite
def generate_dag(draw):
    tasks = []
    for index in range(draw(st.integers(1, 12))):
        dependencies = (
            draw(st.sets(st.sampled_from([candidate["id"] for candidate in tasks])))
            if tasks
            else ()
        )
        tasks.append(build_task(f"t{index}", *sorted(dependencies)))
    return draw(st.permutations(tasks))


@given(generate_dag())
def test_each_task_is_in_the_first_wave_after_its_dependencies(tasks):
    planned_tasks = check_plan(Plan(tasks=tasks), TASK_TYPES, 100).tasks
    waves = {planned_task.id: planned_task.wave for planned_task in planned_tasks}

    assert [planned_task.id for planned_task in planned_tasks] == [
        planned_task["id"] for planned_task in tasks
    ]
    for planned_task in planned_tasks:
        assert planned_task.wave == max(
            (waves[task_id] + 1 for task_id in planned_task.depends_on), default=0
        )


@given(
    generate_dag().filter(lambda tasks: any(planned_task["depends_on"] for planned_task in tasks))
)
def test_dependency_cycle_is_always_rejected(tasks):
    dependent = next(planned_task for planned_task in tasks if planned_task["depends_on"])
    next(candidate for candidate in tasks if candidate["id"] == dependent["depends_on"][0])[
        "depends_on"
    ].append(dependent["id"])

    with pytest.raises(InvalidPlan, match="cycle"):
        check_plan(Plan(tasks=tasks), TASK_TYPES, 100)


def test_task_type_dependency_may_be_indirect():
    types = TASK_TYPES | {
        "first": TaskType(name="first"),
        "last": TaskType(name="last", depends_on=["first"]),
    }
    tasks = [build_task("a", type="first"), build_task("b", "a"), build_task("c", "b", type="last")]

    assert check_plan(Plan(tasks=tasks), types, 9).waves == [["a"], ["b"], ["c"]]


@given(st.tuples(*[st.floats(0, 1)] * 3))
def test_composite_score_is_between_the_lowest_and_highest_score(score_values):
    scores = Scores(
        intent_match=score_values[0], completeness=score_values[1], coherence=score_values[2]
    )
    report = build_validation_report(scores, (0.5, 0.3, 0.2), 0.75)

    assert min(score_values) - 1e-4 <= report.composite_score <= max(score_values) + 1e-4
    assert report.passed == (report.composite_score >= 0.75)


@given(st.lists(st.integers(1, 9), max_size=6), st.integers(0, 40), st.integers(1, 9))
def test_round_robin_fills_capacity_evenly_within_the_per_user_limit(
    queue_lengths, capacity, per_user_limit
):
    queues = [AdmissionQueue(f"u{index}", 0, count) for index, count in enumerate(queue_lengths)]
    admitted_counts = Counter(allocate_round_robin(queues, capacity, {}, per_user_limit))
    unsatisfied_queues = [
        queue for queue in queues if admitted_counts[queue] < min(queue.queued, per_user_limit)
    ]

    assert admitted_counts.total() == min(
        capacity, sum(min(count, per_user_limit) for count in queue_lengths)
    )
    assert all(admitted_counts[queue] <= min(queue.queued, per_user_limit) for queue in queues)
    assert all(
        admitted_counts[queue] >= max(admitted_counts.values(), default=0) - 1
        for queue in unsatisfied_queues
    )


@given(st.text(), st.integers(4, 50))
def test_pagination_is_lossless_and_within_the_size_limit(text, max_bytes):
    assert "".join(split_into_pages(text, max_bytes)) == text
    assert all(count_bytes(page) <= max_bytes for page in split_into_pages(text, max_bytes))


@given(st.lists(st.integers(0, 100)), st.integers(0, 500))
def test_fair_shares_use_but_do_not_exceed_the_size_limit(sizes, max_bytes):
    shares = allocate_fair_shares(sizes, max_bytes)

    assert all(share <= requested_size for share, requested_size in zip(shares, sizes, strict=True))
    assert sum(shares) == min(max_bytes, sum(sizes))


PROSE = st.text(st.characters(exclude_characters="{"))


@given(
    PROSE, st.dictionaries(st.text(), st.text() | st.dictionaries(st.text(), st.integers())), PROSE
)
def test_json_is_extracted_from_any_surrounding_prose(prefix, value, suffix):
    assert list(extract_json_objects(prefix + json.dumps(value) + suffix)) == [value]


@given(st.text(st.characters(exclude_categories=())), st.text('{}[]":, aN1\\'))
def test_any_text_can_be_encoded_and_searched(text, json_fragments):
    assert replace_lone_surrogates(text).encode().decode() == replace_lone_surrogates(
        replace_lone_surrogates(text)
    )
    assert all(isinstance(value, dict) for value in extract_json_objects(json_fragments))
