"""Operator features: tokens, reports, metrics, export, retention and diagnostics."""
