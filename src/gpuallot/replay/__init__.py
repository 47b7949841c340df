"""`gpuallot replay`: fill an empty cluster with a stream of pods, and see how much is allocated."""
