"""The tree of Queues, and what each holds."""
