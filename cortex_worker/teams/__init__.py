"""A team's agents, and each user's ants."""
