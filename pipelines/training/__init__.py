"""The parts of the adapter's training."""
