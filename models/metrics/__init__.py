"""Scores of stylized images, and the networks that they are taken with."""
