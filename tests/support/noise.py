"""The sampler's noise for a whole vocabulary."""

import numpy as np

from specd.backends.noise import compute_gumbel_noise, derive_noise_state, generate_random_bits


def compute_noise(seed, position, vocab_size):
    state = np.uint64(derive_noise_state(seed, position))
    return compute_gumbel_noise(generate_random_bits(state, np.arange(vocab_size, dtype=np.uint64)))
