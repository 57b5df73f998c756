"""An MCP server over a sales database that is generated from a fixed seed at each start."""

import itertools
import random
import sqlite3
from typing import Literal, get_args

from mcp.server.mcpserver import MCPServer
from mcp_types import ToolAnnotations

Store = Literal["Oslo", "Bern", "Porto", "Graz"]
Product = Literal["lamp", "chair", "desk", "rug", "shelf"]
Month = Literal["January", "February", "March"]
PRICES = {"lamp": 39, "chair": 85, "desk": 240, "rug": 120, "shelf": 65}


def generate_database() -> sqlite3.Connection:
    db, rng = sqlite3.connect(":memory:"), random.Random(7)
    db.execute("CREATE TABLE sales (store, product, month, day, units, euros)")
    for store, product, month in itertools.product(*map(get_args, (Store, Product, Month))):
        demand = 2 + rng.random() * 10
        for day in range(1, 29):
            units = int(rng.random() * demand)
            row = (store, product, month, day, units, units * PRICES[product])
            db.execute("INSERT INTO sales VALUES (?, ?, ?, ?, ?, ?)", row)
    return db


DB = generate_database()
server = MCPServer("sales", log_level="WARNING")
tool = server.tool(annotations=ToolAnnotations(read_only_hint=True))


def fetch_scalar(query: str, *values: str) -> int | str:
    return DB.execute(query, values).fetchone()[0]


@tool
async def revenue(store: Store, month: Month) -> str:
    """A store's revenue in a month."""
    euros = fetch_scalar("SELECT sum(euros) FROM sales WHERE store = ? AND month = ?", store, month)
    return f"{store}'s revenue in {month} was {euros} euros."


@tool
async def units_sold(product: Product, month: Month) -> str:
    """How many of a product were sold in a month."""
    units = fetch_scalar(
        "SELECT sum(units) FROM sales WHERE product = ? AND month = ?", product, month
    )
    return f"{units} units of {product} were sold in {month}."


@tool
async def best_store(month: Month) -> str:
    """Which store had the highest revenue in a month."""
    query = "SELECT store FROM sales WHERE month = ? GROUP BY store ORDER BY sum(euros) DESC"
    return f"{fetch_scalar(query, month)} had the highest revenue in {month}."


if __name__ == "__main__":
    server.run()
