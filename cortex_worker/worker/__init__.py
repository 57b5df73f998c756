"""The worker process, which consumes Celery messages, and claims and runs their steps."""
