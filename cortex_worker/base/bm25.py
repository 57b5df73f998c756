"""Ranks texts by relevance to a query, with Okapi BM25."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from unicodedata import normalize

MAX_TEXT_CHARS = 10_000
_SATURATION, _LENGTH_WEIGHT = 1.2, 0.75
_CAMEL_CASE_BOUNDARY = re.compile(r"(?<=[a-z\d])(?=[A-Z])")
# Chinese and Japanese have no spaces, so each of their characters counts as a word.
_WORD = re.compile(r"[\u3040-\u9fff]|[^\W_\u3040-\u9fff]+")
_SUFFIX = re.compile(r"(?<=\w{3})(ies|ing|es|ed|e|y|(?<!s)s)$")
_ACCENT = re.compile(r"[\u0300-\u036f]")
# Stop words. They include "user", because most stored facts start with it.
_STOP_WORD = re.compile(
    "a|about|am|an|and|any|are|as|at|be|been|but|by|can|could|did|do|does|for|from|had|has|have|he|"
    "her|his|how|i|if|in|is|it|its|me|my|of|on|or|our|please|s|she|should|so|t|that|the|their|them|"
    "they|this|to|user|was|we|were|what|when|where|which|who|why|will|with|would|you|your"
)


def _split_words(text: str) -> list[str]:
    return _WORD.findall(_CAMEL_CASE_BOUNDARY.sub(" ", text[:MAX_TEXT_CHARS]).casefold())


def _extract_stems(text: str) -> list[str]:
    return [_SUFFIX.sub("", word) for word in _split_words(text)]


def extract_keywords(text: str) -> list[str]:
    """Return the distinct stems of `text`, case-folded and without accents or stop words."""
    unaccented = _ACCENT.sub("", normalize("NFKD", text[:MAX_TEXT_CHARS].casefold()))
    words = (word for word in _split_words(unaccented) if not _STOP_WORD.fullmatch(word))
    return list(dict.fromkeys(_SUFFIX.sub("", word) for word in words))


class Bm25Index:
    def __init__(self, texts: Sequence[str]) -> None:
        stem_counts_by_text = [Counter(_extract_stems(text)) for text in texts]
        average_length = (
            sum(stem_counts.total() for stem_counts in stem_counts_by_text)
            / max(len(stem_counts_by_text), 1)
            or 1
        )
        self._text_count = len(stem_counts_by_text)
        self._weights: dict[str, dict[int, float]] = defaultdict(dict)
        for text_index, stem_counts in enumerate(stem_counts_by_text):
            damping = _SATURATION * (
                1 - _LENGTH_WEIGHT + _LENGTH_WEIGHT * stem_counts.total() / average_length
            )
            for stem, frequency in stem_counts.items():
                self._weights[stem][text_index] = frequency / (frequency + damping)

    def search(self, query: str) -> list[int]:
        """Return the indexes of the texts that share a stem with `query`, highest score first."""
        scores: dict[int, float] = defaultdict(float)
        for stem in dict.fromkeys(_extract_stems(query)):
            weights = self._weights.get(stem, {})
            inverse_frequency = math.log(
                1 + (self._text_count - len(weights) + 0.5) / (len(weights) + 0.5)
            )
            for text_index, weight in weights.items():
                scores[text_index] += inverse_frequency * weight
        return sorted(scores, key=scores.__getitem__, reverse=True)
