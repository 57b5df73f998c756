"""The agent as an A2A server. A task is a session, and a context is a thread."""
