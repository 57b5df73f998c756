"""The A2A client for remote agents. Its modules require the `a2a` extra."""
