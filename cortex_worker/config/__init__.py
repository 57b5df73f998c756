"""Loads and validates the configuration: cortex.yaml and environment variables."""
