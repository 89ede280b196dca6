"""StyDiff's networks and objective (Eq. 4-9)."""
