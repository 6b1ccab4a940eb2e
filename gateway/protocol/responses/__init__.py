"""OpenAI's Responses API, as chat."""
