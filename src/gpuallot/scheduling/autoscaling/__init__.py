"""What an autoscaler is shown of the work that waits."""
