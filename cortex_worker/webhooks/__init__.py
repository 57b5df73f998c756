"""Webhooks: registration, the outbox and delivery."""
