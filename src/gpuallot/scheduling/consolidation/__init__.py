"""Which running pods to move, and where, so that scattered room comes together. No I/O or clock.

Control, `defrag` and `replay` all plan with this. A move is a restart: the pod is evicted, and its
controller's next pod gets the place that was found for it.
"""
