"""SQL for learned task types and blueprints."""
