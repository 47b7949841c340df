"""Start jobs whole: run the line, keep each plan's room, evict for it, and bind its members."""
