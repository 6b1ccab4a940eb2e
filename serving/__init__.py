"""Engines: launching them, and metering what they use."""
