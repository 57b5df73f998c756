"""The MCP client: connections, transports and results."""
