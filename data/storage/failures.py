"""The failures of a download that may pass."""

PASSING_FAULTS = (408, 429, 500, 502, 503, 504)
TIMED_OUT, NO_CONNECTION = "timed out", "connection failed"
PASSING_REASONS = {TIMED_OUT, NO_CONNECTION, *(f"HTTP {status}" for status in PASSING_FAULTS)}
