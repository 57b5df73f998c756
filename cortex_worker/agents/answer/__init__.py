"""Synthesis and validation of a session's answer."""
