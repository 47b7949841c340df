"""The cluster's side: the webhook and the scheduler extender."""
