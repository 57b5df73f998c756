"""Database connections, the schema and query compilation, for PostgreSQL and SQLite."""
