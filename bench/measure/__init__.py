"""Replaying workloads against real engines, and noting what each call cost."""
