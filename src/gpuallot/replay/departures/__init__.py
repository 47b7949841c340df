"""Pods that come and go at the times of a trace, with consolidation and without."""
