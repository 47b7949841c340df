"""`gpuallot migrate`: what a cluster runs today, and how to switch it. It changes nothing."""
