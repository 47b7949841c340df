"""Ledger and demand in, grant or reasons out. Pure, and the only place that chooses cards."""
