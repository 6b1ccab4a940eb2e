"""A stand-in for vLLM on machines without a GPU: a real model and a real prefix cache behind vLLM's API."""
