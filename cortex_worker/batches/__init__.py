"""Batches: many sessions submitted, controlled and reported on together."""
