"""LLM requests: model selection, fallbacks, usage accounting and transports."""
