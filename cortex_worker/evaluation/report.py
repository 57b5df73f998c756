"""Grades a batch's results against its cases, aggregates them, and compares two such runs."""

import math
from collections import Counter
from collections.abc import Sequence
from statistics import NormalDist, fmean, median
from typing import Literal, Self

from pydantic import BaseModel

from cortex_worker.evaluation.cases import Case, FactMatcher
from cortex_worker.models.batches import Result
from cortex_worker.models.states import SessionStatus

_Z_SCORE_95 = NormalDist().inv_cdf(0.975)


def compute_paired_interval(gained: int, lost: int, case_count: int) -> tuple[float, float]:
    """Return the 95% confidence interval of the difference in accuracy between two paired runs.

    Only the second run is correct on `gained` cases, and only the first on `lost` cases.
    """
    return 0.0 - _compute_upper_bound(lost, gained, case_count), _compute_upper_bound(
        gained, lost, case_count
    )


def _compute_upper_bound(gained: int, lost: int, case_count: int) -> float:
    low, high = (gained - lost) / case_count, 1.0
    for _ in range(50):
        middle = (low + high) / 2
        deviation = case_count * middle - (gained - lost) - 1
        if deviation > _Z_SCORE_95 * math.sqrt(_compute_variance(gained, lost, case_count, middle)):
            high = middle
        else:
            low = middle
    return high


def _compute_variance(gained: int, lost: int, case_count: int, difference: float) -> float:
    """Return the variance of `gained - lost` if the true difference is `difference`.

    It uses the maximum likelihood estimate of the probability of a loss.
    """
    linear_coefficient = (2 * case_count - gained + lost) * difference - gained - lost
    constant_term = -lost * difference * (1 - difference)
    loss_probability = (
        math.sqrt(max(linear_coefficient * linear_coefficient - 8 * case_count * constant_term, 0))
        - linear_coefficient
    ) / (4 * case_count)
    return max(case_count * (2 * loss_probability + difference * (1 - difference)), 0)


class GradedResult(Result, frozen=True):
    right: bool
    missing: list[str]  # Expected facts that the answer does not state.
    forbidden: list[str]  # Forbidden facts that the answer states.

    @classmethod
    def from_result(cls, case: Case, result: Result) -> Self:
        answer_matcher = FactMatcher(result.response or "")
        missing = [fact for fact in case.expected if fact not in answer_matcher]
        forbidden = [fact for fact in case.forbidden if fact in answer_matcher]
        is_correct = result.status is SessionStatus.COMPLETED and not missing and not forbidden
        return cls(**dict(result), right=is_correct, missing=missing, forbidden=forbidden)


class EvaluationRun(BaseModel, frozen=True):
    name: str
    batch_id: str
    total: int
    right: int
    completed: int
    scored: int
    mean_score: float | None  # Over the answers that the validator scored.
    total_tokens: int
    cost_usd: float | None  # None if the price of any call is unknown.
    median_seconds: float | None
    cases: list[GradedResult]

    @classmethod
    def from_results(
        cls, name: str, batch_id: str, cases: Sequence[Case], results: Sequence[Result]
    ) -> Self:
        graded_results = [
            GradedResult.from_result(case, result)
            for case, result in zip(cases, results, strict=True)
        ]
        scores = [
            graded.validation_score
            for graded in graded_results
            if graded.validation_score is not None
        ]
        costs = [graded.cost_usd for graded in graded_results if graded.cost_usd is not None]
        durations = [
            graded.duration_seconds
            for graded in graded_results
            if graded.duration_seconds is not None
        ]
        return cls(
            name=name,
            batch_id=batch_id,
            total=len(graded_results),
            right=sum(graded.right for graded in graded_results),
            completed=sum(graded.status is SessionStatus.COMPLETED for graded in graded_results),
            scored=len(scores),
            mean_score=round(fmean(scores), 4) if scores else None,
            total_tokens=sum(graded.total_tokens for graded in graded_results),
            cost_usd=round(sum(costs), 10) if len(costs) == len(graded_results) else None,
            median_seconds=round(median(durations), 3) if durations else None,
            cases=graded_results,
        )


class Comparison(BaseModel, frozen=True):
    """The second run against the first. `low` and `high` bound `difference` with 95% confidence."""

    gained: int
    lost: int
    difference: float  # In the fraction of correct answers.
    low: float
    high: float
    verdict: Literal["better", "worse", "undecided"]

    @classmethod
    def from_runs(cls, first: EvaluationRun, second: EvaluationRun) -> Self:
        pairs = Counter(
            (first_result.right, second_result.right)
            for first_result, second_result in zip(first.cases, second.cases, strict=True)
        )
        gained, lost = pairs[False, True], pairs[True, False]
        low, high = compute_paired_interval(gained, lost, first.total)
        return cls(
            gained=gained,
            lost=lost,
            difference=round((gained - lost) / first.total, 4),
            low=round(low, 4),
            high=round(high, 4),
            verdict="better" if low > 0 else "worse" if high < 0 else "undecided",
        )


class Report(BaseModel, frozen=True):
    runs: list[EvaluationRun]
    comparison: Comparison | None

    @classmethod
    def from_runs(cls, runs: list[EvaluationRun]) -> Self:
        return cls(runs=runs, comparison=Comparison.from_runs(*runs) if len(runs) == 2 else None)
