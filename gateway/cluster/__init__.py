"""One elected gateway places calls, keeps tenants' limits and indexes live conversations for all."""
