"""Models that a provider runs, behind the OpenAI or the Anthropic API."""
