"""The Celery integration: the app, the publisher, and a consumer whose pool runs coroutines."""
