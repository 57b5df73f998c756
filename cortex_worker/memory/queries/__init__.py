"""SQL for facts and their two indexes."""
