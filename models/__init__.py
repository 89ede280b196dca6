"""Networks, losses, metrics and the diffusers pipeline."""
