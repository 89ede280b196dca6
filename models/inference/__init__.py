"""Style transfer with a trained adapter, as a diffusers pipeline."""
