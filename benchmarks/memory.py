"""Measures the quality and the speed of memory recall.

python -m benchmarks.memory quality   (needs `pip install fastembed`, and downloads a model)
python -m benchmarks.memory postgresql|sqlite [plain] [N…]
"""

import asyncio
import itertools
import json
import random
import statistics
import sys
import tempfile
import time
from base64 import b64encode
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

from cryptography.fernet import Fernet

from cortex_worker.base.ids import generate_id
from cortex_worker.base.vectors import quantize_vector, sort_by_similarity
from cortex_worker.db.columns import Cipher
from cortex_worker.db.query import POSTGRESQL
from cortex_worker.db.schema import migrate_database, open_database
from cortex_worker.memory.queries import capture as capture_queries
from cortex_worker.memory.queries import facts
from cortex_worker.memory.queries import vectors as vector_queries
from cortex_worker.memory.recall import RecallQuery, find_relevant_facts, select_facts
from cortex_worker.memory.vector_search import VectorIndex
from cortex_worker.models.memory import FactScope, Statement
from harness.servers import PostgresServer

USER, MODEL, DIMENSIONS = "ana", "Xenova/all-MiniLM-L6-v2", 384
# MAX_PROMPT_BYTES and RESULT_LIMIT are derived from the default `max_tokens`.
MAX_PROMPT_BYTES, RESULT_LIMIT, FILLER_COUNT = 3000, 50, 5000
LINES = Path(__file__).with_name("memory_cases.txt").read_text().splitlines()
CASES = [line.split(" | ") for line in LINES if not line.startswith("#")]
build_recall_query = partial(RecallQuery, USER, "agent", None, tuple(FactScope))
rng = random.Random(1)


def parse_statement(line):
    key, _, text = line.partition(": ")
    return Statement(scope="entity", key=key, text=text)


async def store_facts(db, statements, vectors, user_id=USER):
    fact_ids = [generate_id() for _ in statements]
    shared_columns = {"user_id": user_id, "agent": "agent", "session_id": "s", "since": time.time()}
    shared_columns |= {"scope": "entity", "place": "entity"} | dict.fromkeys(
        ("thread_id", "kept_by", "until")
    )
    rows = (
        shared_columns | {"id": fact_id, "first_id": fact_id, "statement": statement}
        for fact_id, statement in zip(fact_ids, statements, strict=True)
    )
    async with db.open_snapshot() as tx:
        await capture_queries.insert_facts(tx, rows)
        await vector_queries.insert_vectors(
            tx, user_id, MODEL, dict(zip(fact_ids, vectors, strict=True))
        )
    return fact_ids


def load_embedding_model():
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType

    TextEmbedding.add_custom_model(MODEL, PoolingType.MEAN, True, ModelSource(hf=MODEL), DIMENSIONS)
    model = TextEmbedding(MODEL)
    return lambda texts: [
        quantize_vector(vector.tolist()) for vector in model.embed(texts, batch_size=32)
    ]


def generate_filler_statement():
    """Join the start of one distractor fact to the end of another, to reuse the cases' words."""
    start, end = (rng.choice(rng.choice(CASES)[2:]).split() for _ in range(2))
    return parse_statement(
        " ".join(start[: max(len(start) // 2, 4)] + end[max(len(end) // 2, 4) :])
    )


async def measure_quality(db):
    embed, vector_index, results, vectors_by_id = load_embedding_model(), VectorIndex(db), {}, {}
    requests = [case[0] for case in CASES]
    request_vectors = embed(requests)
    labelled_statements = [parse_statement(line) for case in CASES for line in case[1:]]
    for statements in (
        labelled_statements,
        [generate_filler_statement() for _ in range(FILLER_COUNT)],
    ):
        vectors = embed([statement.search_text for statement in statements])
        vectors_by_id |= zip(await store_facts(db, statements, vectors), vectors, strict=True)
        ranks = {"keywords": [], "embeddings": [], "embeddings, exhaustive": [], "both": []}
        for request, vector, expected_id in zip(
            requests, request_vectors, list(vectors_by_id)[::3], strict=False
        ):
            rankings = (
                [
                    fact.id
                    for fact in await find_relevant_facts(
                        db, vector_index, build_recall_query(request), RESULT_LIMIT
                    )
                ],
                await vector_index.find_nearest(USER, ["entity"], MODEL, vector, RESULT_LIMIT),
                sort_by_similarity(vector, vectors_by_id),
                [
                    fact.id
                    for fact in await find_relevant_facts(
                        db, vector_index, build_recall_query(request, (MODEL, vector)), RESULT_LIMIT
                    )
                ],
            )
            for method_ranks, fact_ids in zip(ranks.values(), rankings, strict=True):
                method_ranks.append(
                    fact_ids.index(expected_id) if expected_id in fact_ids else len(vectors_by_id)
                )
        results[f"{len(vectors_by_id)} facts, {len(CASES)} requests"] = {
            method: {f"@{k}": sum(rank < k for rank in method_ranks) for k in (1, 5, 10, 25)}
            for method, method_ranks in ranks.items()
        }
    return results


VOCABULARY = [f"w{index}x" for index in range(30_000)]
ZIPF_CUMULATIVE_WEIGHTS = list(
    itertools.accumulate(1 / rank for rank in range(1, len(VOCABULARY) + 1))
)


def generate_text(word_count):
    return " ".join(rng.choices(VOCABULARY, cum_weights=ZIPF_CUMULATIVE_WEIGHTS, k=word_count))


def generate_vector():
    return b64encode(rng.randbytes(DIMENSIONS)).decode()


async def measure_median_ms(operation, repeat_count):
    async def measure_once():
        started_at = time.perf_counter()
        await operation()
        return 1000 * (time.perf_counter() - started_at)

    return round(statistics.median([await measure_once() for _ in range(repeat_count)]), 1)


async def measure_speed(db, sizes):
    async def recall_facts(vector_index, should_embed):
        assert await select_facts(
            db,
            vector_index,
            build_recall_query(generate_text(15), should_embed and (MODEL, generate_vector())),
            MAX_PROMPT_BYTES,
        )

    async def capture_facts():
        source = capture_queries.FactSource(USER, "agent", None, "s", outlives_session=True)
        async with db.transaction() as tx:
            fact_ids = await capture_queries.store_statements(tx, source, generate_statements(3))
        assert await vector_queries.find_unembedded_facts(db, USER, MODEL, 96) == fact_ids
        async with db.transaction() as tx:
            await vector_queries.insert_vectors(
                tx, USER, MODEL, {fact_id: generate_vector() for fact_id in fact_ids}
            )

    def generate_statements(count):
        return [parse_statement(f"{generate_text(2)}: {generate_text(8)}") for _ in range(count)]

    results = {}
    # Add small users, from which PostgreSQL would estimate that every user has few facts.
    for user_index in range(300):
        await store_facts(
            db, generate_statements(3), [generate_vector() for _ in range(3)], f"user{user_index}"
        )
    for previous_size, size in itertools.pairwise([0, *sizes]):
        await store_facts(
            db,
            generate_statements(size - previous_size),
            [generate_vector() for _ in range(size - previous_size)],
        )
        if db.dialect is POSTGRESQL:
            async with db.connect() as connection:
                await connection.execute("ANALYZE")  # As autovacuum does within a minute.
        results[size] = {
            "first_with_embeddings_ms": await measure_median_ms(
                partial(recall_facts, vector_index := VectorIndex(db), True), 1
            ),
            "keywords_ms": await measure_median_ms(partial(recall_facts, vector_index, None), 21),
            "with_embeddings_ms": await measure_median_ms(
                partial(recall_facts, vector_index, True), 21
            ),
            "store_3_facts_ms": await measure_median_ms(capture_facts, 11),
        }
    async with db.transaction() as tx:
        results["erase_2000_ms"] = await measure_median_ms(
            partial(facts.erase_oldest_facts, tx, USER), 1
        )
    return results


async def main(mode, *arguments):
    with ExitStack() as stack:
        database_location = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "cortex.db"
        if mode == "postgresql":
            migrate_database(
                database_location := stack.enter_context(closing(PostgresServer())).url()
            )
        cipher = Cipher([] if "plain" in arguments else [Fernet.generate_key().decode()])
        sizes = [int(argument) for argument in arguments if argument.isdigit()] or [
            1000,
            10_000,
            100_000,
        ]
        db = await open_database(database_location, cipher)
        try:
            return await (measure_quality(db) if mode == "quality" else measure_speed(db, sizes))
        finally:
            await db.close()


print(json.dumps(asyncio.run(main(*sys.argv[1:])), indent=2))
