"""Transports send one request to a model endpoint and yield its response."""
