"""Whether a call lost the cache, where, and why. No I/O."""
