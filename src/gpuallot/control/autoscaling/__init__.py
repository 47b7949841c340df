"""Tell node autoscalers, and other schedulers, what they can't see of shares, gates and limits."""
