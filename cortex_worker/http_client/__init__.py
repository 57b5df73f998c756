"""Outbound HTTP requests to URLs that users and models supply."""
