from cortex_worker import idempotent

ORDERS = {
    1001: {"article": "Bell", "euros": 12, "days_ago": 45},
    1002: {"article": "Helmet", "euros": 80, "days_ago": 3},
}


@idempotent
def look_up(number: int) -> dict | str:
    """An order's article, price and age."""
    return ORDERS.get(number, "There is no such order.")
