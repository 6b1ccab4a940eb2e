"""The models that the gateway serves, and calls to them."""
