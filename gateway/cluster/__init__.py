"""The scheduler as it runs, against the clock, the fleet and the other gateways."""
