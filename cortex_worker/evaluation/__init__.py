"""Evaluation: reads cases with expected facts, grades the answers, and compares two runs."""
