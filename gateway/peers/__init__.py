"""How gateways on one PostgreSQL database hear of each other, and take turns to decide."""
