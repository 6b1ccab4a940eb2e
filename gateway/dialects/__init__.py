"""The Messages and Responses APIs. Each becomes one chat request, and is answered from its chat reply."""
