"""Terminal output: tables, progress and results."""
