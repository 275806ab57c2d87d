"""Users' own definitions, turned into ops."""
