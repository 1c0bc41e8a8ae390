"""State that outlives a restart: in SQLite for one gateway, or in PostgreSQL for a fleet.

Start with `store`, which runs transactions, and `records`, which is what they can do.
"""
