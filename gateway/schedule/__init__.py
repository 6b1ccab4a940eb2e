"""Which replica serves a call. No I/O; the clock is an argument."""
