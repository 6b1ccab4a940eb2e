"""Questions about the ledger, and their answers as JSON, text and CSV."""
