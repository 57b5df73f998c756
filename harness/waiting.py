"""Polls a condition until it returns a truthy value, and fails after a timeout."""

import asyncio
import inspect
import time


def wait_until(condition, timeout_seconds=60):
    deadline = time.monotonic() + timeout_seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, (
            f"timed out after {timeout_seconds} s: {inspect.getsource(condition)}"
        )
        time.sleep(0.02)
    return value


async def wait_until_async(condition, timeout_seconds=60):
    deadline = time.monotonic() + timeout_seconds
    while True:
        value = condition()
        if value := await value if inspect.isawaitable(value) else value:
            return value
        assert time.monotonic() < deadline, (
            f"timed out after {timeout_seconds} s: {inspect.getsource(condition)}"
        )
        await asyncio.sleep(0.02)
