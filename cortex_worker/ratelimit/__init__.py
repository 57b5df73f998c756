"""Fleet-wide rate limits, and the shared counters that enforce them."""
