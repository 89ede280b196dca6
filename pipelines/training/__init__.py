"""What every method's training shares: callbacks, checkpoints, strategies and validation."""
