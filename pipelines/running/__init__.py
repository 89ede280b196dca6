"""What takes a recipe through its stages: records, locks, processes, signals and logging."""
