"""Check live replicas and settings for what defeats the cache, and say how to fix it."""
