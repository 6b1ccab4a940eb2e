"""The text of conversations, for an operator who turns that on."""
