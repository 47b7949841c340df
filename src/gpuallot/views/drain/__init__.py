"""`gpuallot drain`: `rules` says who has to go, and `run` evicts them and waits."""
