"""Whether a model still finds a value that the gateway has moved, or a name that a cut has kept."""
