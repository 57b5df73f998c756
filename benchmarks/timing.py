"""Measures the median duration of a function."""

import statistics
import time


def measure_median_ms(operation, repeat_count=5):
    def measure_once():
        started_at = time.perf_counter()
        operation()
        return time.perf_counter() - started_at

    return round(1000 * statistics.median(measure_once() for _ in range(repeat_count)), 1)
