"""Sources, image loading, shards, sample order and augmentation."""
