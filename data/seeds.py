"""Randomness as a function of names and counters, so that no generator's state is ever saved."""

import hashlib

import numpy as np


def derive_seed(*parts: object) -> int:
    """63 bits that depend on every part, such as (seed, "noise", position)."""
    return int.from_bytes(hashlib.sha256("\0".join(map(str, parts)).encode()).digest()[:8]) >> 1


def derive_rng(*parts: object) -> np.random.Generator:
    return np.random.default_rng(derive_seed(*parts))
