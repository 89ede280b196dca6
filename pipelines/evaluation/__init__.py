"""Protocols, scores, baselines, ablations and the report."""
