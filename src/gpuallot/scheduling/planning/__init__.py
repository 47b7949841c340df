"""Plan a whole job on a snapshot: its nodes, its victims, and the nodes to keep for it."""
