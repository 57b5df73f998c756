"""Prints cases.csv. Expected answers are computed from the rows, independently of the tools."""

import csv
import sys
from typing import get_args

from sales import DB, Store

STORES = get_args(Store)
ROWS = DB.execute("SELECT store, product, month, units, euros FROM sales").fetchall()


def sum_revenue(store: str, month: str) -> int:
    return sum(
        euros
        for row_store, _, row_month, _, euros in ROWS
        if (row_store, row_month) == (store, month)
    )


def sum_units_sold(product: str, month: str) -> int:
    return sum(
        units
        for _, row_product, row_month, units, _ in ROWS
        if (row_product, row_month) == (product, month)
    )


def find_best_store(month: str) -> str:
    return max(STORES, key=lambda store: sum_revenue(store, month))


CASES = {
    "one-1": ("What was Oslo's revenue in January?", [sum_revenue("Oslo", "January")]),
    "one-2": ("How many desks were sold in March?", [sum_units_sold("desk", "March")]),
    "one-3": (
        "Name only the store with the highest revenue in February.",
        [find_best_store("February")],
    ),
    "one-4": (
        "Report the revenue of the Graz store for February.",
        [sum_revenue("Graz", "February")],
    ),
    "many-1": (
        "Report the March revenue of Bern and of Porto.",
        [sum_revenue("Bern", "March"), sum_revenue("Porto", "March")],
    ),
    "many-2": (
        "How many lamps were sold in January, and how many in February?",
        [sum_units_sold("lamp", "January"), sum_units_sold("lamp", "February")],
    ),
    "many-3": (
        "Report Porto's revenue in January, and how many rugs were sold in January.",
        [sum_revenue("Porto", "January"), sum_units_sold("rug", "January")],
    ),
    "many-4": (
        "Report Oslo's revenue for each of January, February and March.",
        [sum_revenue("Oslo", month) for month in ("January", "February", "March")],
    ),
    "chain-1": (
        "Which store had the highest revenue in January, and what was that revenue?",
        [find_best_store("January"), sum_revenue(find_best_store("January"), "January")],
    ),
    "chain-2": (
        "Find the store with the highest revenue in March, and report its February revenue.",
        [find_best_store("March"), sum_revenue(find_best_store("March"), "February")],
    ),
    "sum-1": (
        "How many chairs were sold in February and March together?",
        [sum_units_sold("chair", "February") + sum_units_sold("chair", "March")],
    ),
    "sum-2": (
        "What was the combined revenue of Bern and Graz in January?",
        [sum_revenue("Bern", "January") + sum_revenue("Graz", "January")],
    ),
}

writer = csv.writer(sys.stdout, lineterminator="\n")
writer.writerow(["custom_id", "request", "expected", "forbidden"])
for case_id, (request, expected_values) in CASES.items():
    # Forbid the other stores, so that an answer that lists every store fails.
    forbidden_stores = (
        [store for store in STORES if store not in expected_values]
        if expected_values[-1] in STORES
        else []
    )
    writer.writerow(
        [case_id, request, "; ".join(map(str, expected_values)), "; ".join(forbidden_stores)]
    )
