"""Serves the agent over third-party protocols: A2A, AG-UI and MCP."""
