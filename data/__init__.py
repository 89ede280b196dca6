"""Sources, datasets, storage and imaging."""
