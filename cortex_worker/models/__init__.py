"""Data types, one module per feature. They do no I/O."""
