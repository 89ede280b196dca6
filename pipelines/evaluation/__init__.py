"""Protocols, the split that keeps their images out of training, and scoring."""
