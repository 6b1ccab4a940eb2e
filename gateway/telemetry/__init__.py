"""Logs, metrics and traces. None holds message text or a key."""
