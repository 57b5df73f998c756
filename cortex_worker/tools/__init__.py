"""Tool definitions, Python function tools and the MCP client."""
