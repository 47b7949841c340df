"""One GPU manager for Kubernetes: one decision about cards, carried out exactly."""

__version__ = "0.1.0"
