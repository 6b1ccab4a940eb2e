"""Anthropic's Messages API, as chat."""
