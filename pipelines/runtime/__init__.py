"""What a stage is handed: its context, ranks, signals, progress, W&B and loaders."""
