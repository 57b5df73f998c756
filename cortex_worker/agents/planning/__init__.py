"""Routing, the intent gate and planning."""
