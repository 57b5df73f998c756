"""The final answer, the evidence behind it and its scores."""

from collections.abc import Sequence
from typing import Annotated, NamedTuple

from pydantic import BaseModel, Field

from cortex_worker.base.errors import CortexError
from cortex_worker.models.plan import ValidatedTask

MIN_INTENT_MATCH = 0.6  # Below this an answer fails, whatever its composite score.

Score = Annotated[float, Field(ge=0, le=1)]


class Finding(NamedTuple):
    """A task's output, or a summary of several outputs."""

    source: str
    text: str


class MissingResult(NamedTuple):
    """A task or batch item that did not complete."""

    name: str
    state: str
    instruction: str


class Scores(BaseModel, frozen=True):
    """The validator model's response."""

    intent_match: Score
    completeness: Score
    coherence: Score
    feedback: str = ""
    # The 1-based numbers of the unmet acceptance criteria.
    unmet: list[int] | None = None


class ValidationReport(BaseModel, frozen=True):
    intent_match_score: float
    completeness_score: float
    coherence_score: float
    composite_score: float
    passed: bool
    feedback: str
    unmet_criteria: tuple[str, ...] = ()


class Answer(BaseModel, frozen=True):
    """The output of synthesis, and then of validation."""

    text: str
    # The summarized evidence, if it exceeded the prompt limit.
    notes: list[Finding] | None = None
    report: ValidationReport | None = None
    # Tasks to run before synthesis is repeated.
    extra_tasks: tuple[ValidatedTask, ...] = ()


def build_validation_report(
    scores: Scores,
    weights: tuple[float, float, float],
    threshold: float,
    criteria: Sequence[str] = (),
) -> ValidationReport:
    unmet_criteria = _get_unmet_criteria(scores.unmet, criteria) if criteria else ()
    score_values = (scores.intent_match, scores.completeness, scores.coherence)
    composite = round(
        sum(score * weight for score, weight in zip(score_values, weights, strict=True)), 4
    )
    return ValidationReport(
        intent_match_score=scores.intent_match,
        completeness_score=scores.completeness,
        coherence_score=scores.coherence,
        composite_score=composite,
        passed=composite >= threshold
        and scores.intent_match >= MIN_INTENT_MATCH
        and not unmet_criteria,
        feedback=scores.feedback,
        unmet_criteria=unmet_criteria,
    )


def _get_unmet_criteria(numbers: list[int] | None, criteria: Sequence[str]) -> tuple[str, ...]:
    """Return the `criteria` with these 1-based `numbers`. None is an error, not a pass."""
    if numbers is None or not all(1 <= number <= len(criteria) for number in numbers):
        message = f'"unmet" must be a list, empty or of numbers from 1 to {len(criteria)}.'
        raise CortexError(message, code="output_invalid")
    return tuple(text for number, text in enumerate(criteria, start=1) if number in numbers)


def rank_report(report: ValidationReport) -> tuple[float, ...]:
    """Return a sort key that is higher for a better answer."""
    return (
        report.passed,
        -len(report.unmet_criteria),
        report.intent_match_score >= MIN_INTENT_MATCH,
        report.composite_score,
    )


def select_best_answer(*answers: Answer | None) -> Answer:
    """Return the first of the highest-ranked `answers` that have a report."""
    scored = [(answer.text, answer.report) for answer in answers if answer and answer.report]
    text, report = max(scored, key=lambda pair: rank_report(pair[1]))
    return Answer(text=text, report=report)
