"""Metrics, traces and log context. None of them contains user text."""
