"""The servers of a model, as one call uses them: replicas, or a provider."""
