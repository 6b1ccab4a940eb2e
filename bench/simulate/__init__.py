"""A fleet of modelled engines behind the gateway's own scheduler. Every figure from here is simulated."""
