"""Replacements for Celery internals. Each module loads only in the processes that need it."""
