"""The engines behind the gateway: their health, their models and calls to them."""
