"""The agent logic of each step: planning, task execution, synthesis and validation."""
