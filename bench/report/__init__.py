"""From the costs of calls to figures, tables, charts and comparisons."""
