"""Serves the agent to an AG-UI front end. A run is one turn of a session."""
