"""Gumbel noise as a pure function of seed, position and token id.

The functions that take a scalar or an array also run as native code in the cpu backend, so they call no others.
"""

from functools import lru_cache
from typing import Any

import numpy as np

GOLDEN_GAMMA = np.uint64(0x9E3779B97F4A7C15)  # SplitMix64's increment
FIRST_MULTIPLIER = np.uint64(0xBF58476D1CE4E5B9)
SECOND_MULTIPLIER = np.uint64(0x94D049BB133111EB)
MAX_NOISE = 37.0  # above the noise of the highest random bits


@lru_cache(maxsize=256)
def derive_noise_state(seed: int, position: int) -> int:
    """Return the SplitMix64 state for `seed` and `position`. Its output at index i is the random bits of token id i."""
    with np.errstate(over="ignore"):  # the arithmetic is modulo 2**64
        return int(generate_random_bits(generate_random_bits(np.uint64(seed), np.uint64(1)), np.uint64(position)))


def generate_random_bits(state: Any, indices: Any) -> Any:
    """Return SplitMix64's outputs at `indices` after `state`. Each is a uint64 scalar or array."""
    words = indices * GOLDEN_GAMMA + state
    words ^= words >> np.uint64(30)
    words *= FIRST_MULTIPLIER
    words ^= words >> np.uint64(27)
    words *= SECOND_MULTIPLIER
    words ^= words >> np.uint64(31)
    return words


def compute_gumbel_noise(random_bits: Any) -> Any:
    """Return one standard Gumbel sample for each of `random_bits`, a uint64 scalar or array.

    Every sample is finite: 52 bits plus one half are exact in a float64, so the uniform sample is neither 0 nor 1.
    """
    return -np.log(-np.log(((random_bits >> np.uint64(12)) + 0.5) * 2.0**-52))


def compute_min_random_bits(noise: float) -> np.uint64:
    """Return a lower bound on the random bits whose Gumbel sample exceeds `noise`. It allows for rounding errors."""
    return np.uint64(np.exp(-np.exp(min(1e-6 - noise, 5.0))) * (1 - 1e-12) * 2.0**64)
