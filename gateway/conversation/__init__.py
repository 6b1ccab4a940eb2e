"""The message model and the conversation tree. No I/O."""
