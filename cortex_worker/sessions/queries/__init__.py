"""SQL for sessions, their steps and workers."""
