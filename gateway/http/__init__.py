"""The ASGI side: connections and their limits, the routes, and the console."""
