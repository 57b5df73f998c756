"""SQL for the operator features."""
