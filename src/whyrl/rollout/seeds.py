"""Randomness by name. Every draw is a function of the run's seed and its place, so resuming needs no saved state."""

import hashlib


def derive_seed(*place: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(place).encode()).digest()[:8]) >> 1
