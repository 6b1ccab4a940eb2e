"""Keep a prompt's front as it was when the client changes it."""
