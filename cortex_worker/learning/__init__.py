"""Learning from finished sessions: task types, and the lessons in blueprints."""
