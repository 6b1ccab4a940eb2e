"""One Messages or Responses call. It becomes a chat request, and is answered from the chat reply."""
