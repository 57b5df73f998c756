"""Live events between processes, and the shared counters for fleet-wide rate limits."""
