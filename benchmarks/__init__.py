"""Measurements of speed and scale. Each `make bench*` target runs one module."""
