"""Embeddings quantized to one byte per dimension, and sign-bit sketches to select candidates."""

import heapq
import math
from array import array
from base64 import b64decode, b64encode
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from sys import intern

_SIGNS = b"0" + b"1" * 127 + b"0" * 128


def quantize_vector(components: Sequence[float]) -> str:
    """Return `components` as base64 signed bytes. Only the direction is preserved."""
    scale = 127 / (max(map(abs, components)) or 1)
    return b64encode(array("b", (round(component * scale) for component in components))).decode()


def build_sketch(vector: str) -> str:
    """Return the sign bits of `vector` in hexadecimal. A leading 1 bit preserves the length."""
    return format(int(b"1" + b64decode(vector).translate(_SIGNS), 2), "x")


def sort_by_similarity(query: str, vectors: dict[str, str]) -> list[str]:
    """Return the keys of `vectors` by descending cosine similarity to `query`."""
    query_components = array("b", b64decode(query)).tolist()

    def compute_similarity(key: str) -> float:
        components = array("b", b64decode(vectors[key])).tolist()
        return math.sumprod(query_components, components) / (math.hypot(*components) or 1)

    return sorted(vectors, key=compute_similarity, reverse=True)


@dataclass
class SketchIndex:
    """Sketches of one user's facts from `first_id` to `last_id`, by partition and fact id."""

    bit_width: int  # A different width means a different model with the same name.
    first_id: str = ""
    last_id: str = ""
    _partitions: dict[str, dict[str, int]] = field(default_factory=dict)

    def __len__(self) -> int:
        return sum(map(len, self._partitions.values()))

    def add(self, fact_id: str, partition: str, sketch: str) -> None:
        self.first_id, self.last_id = (
            min(self.first_id or fact_id, fact_id),
            max(self.last_id, fact_id),
        )
        if (signs := int(sketch, 16)).bit_length() == self.bit_width:
            self._partitions.setdefault(intern(partition), {})[fact_id] = signs

    def remove(self, fact_ids: Collection[str], partitions: Iterable[str]) -> None:
        for signs_by_id in filter(None, map(self._partitions.get, partitions)):
            for fact_id in fact_ids:
                signs_by_id.pop(fact_id, None)

    def find_nearest(self, signs: int, partitions: Iterable[str], count: int) -> list[str]:
        """Return the ids of the `count` facts with the least Hamming distance to `signs`."""
        distances = (
            ((signs ^ other_signs).bit_count(), fact_id)
            for partition in partitions
            for fact_id, other_signs in reversed(self._partitions.get(partition, {}).items())
        )
        return [fact_id for _, fact_id in heapq.nsmallest(count, distances)]
