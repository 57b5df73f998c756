"""`cortex setup` and `cortex config-ui`: a page that edits cortex.yaml and .env."""
