"""Carry out the moves that `scheduling/consolidation` plans."""
