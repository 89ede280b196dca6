"""Shards, atomic files, locks and remote storage."""
