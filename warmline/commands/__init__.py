"""One module a subcommand. Each imports what it runs inside its function, so `--help` stays quick."""
