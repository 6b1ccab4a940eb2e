"""Recorded conversations through a real gateway and a stand-in engine: what a policy costs and removes."""
