"""The account of each call."""
