"""Benchmarks: prefill time saved against GPU seconds per turn."""
