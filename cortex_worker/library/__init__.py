"""The API for embedding Cortex in a Python program."""
