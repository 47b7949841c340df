"""`gpuallot plan`: the cluster's own placement code, run on files."""
