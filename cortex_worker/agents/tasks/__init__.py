"""Task execution for each kind of task type, and output validation."""
