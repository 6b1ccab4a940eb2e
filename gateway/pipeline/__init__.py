"""The path of a call, from its body to its ledger row. `serve.py` has the stages in order."""
