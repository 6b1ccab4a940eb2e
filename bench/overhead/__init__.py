"""What a gateway itself costs: its CPU time, latency and memory, in front of an engine that costs nothing."""
