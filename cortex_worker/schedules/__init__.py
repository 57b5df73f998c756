"""Schedules: cron expressions that submit a session or a batch."""
