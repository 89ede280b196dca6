"""A run as a chain of SLURM jobs."""
