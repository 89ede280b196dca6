"""Decoding, crops, buckets, filters, perceptual hashes and contact sheets."""
