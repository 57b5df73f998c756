"""Token and dollar budgets, and the record of spending."""
