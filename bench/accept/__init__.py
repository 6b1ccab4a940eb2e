"""The acceptance run: one command that checks the stack on a GPU and gives the figures to publish."""
