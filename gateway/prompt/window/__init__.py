"""Caps and cuts, and what the model is told of them."""
