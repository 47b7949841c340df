"""The leader's keeping of the accounts, and of each namespace's copy."""
