"""The functions of `specd.backends.noise` on the device."""

import triton
import triton.language as tl
from triton.language.extra.cuda import libdevice

from specd.backends import noise

GOLDEN_GAMMA = tl.constexpr(int(noise.GOLDEN_GAMMA))
FIRST_MULTIPLIER = tl.constexpr(int(noise.FIRST_MULTIPLIER))
SECOND_MULTIPLIER = tl.constexpr(int(noise.SECOND_MULTIPLIER))
IS_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def generate_random_bits(state, indices):
    words = indices.to(tl.uint64) * GOLDEN_GAMMA + state
    words = (words ^ (words >> 30)) * FIRST_MULTIPLIER
    words = (words ^ (words >> 27)) * SECOND_MULTIPLIER
    return words ^ (words >> 31)


@triton.jit
def derive_noise_state(seed, position):
    return generate_random_bits(generate_random_bits(seed, tl.full((), 1, tl.int32)), position)


@triton.jit
def compute_gumbel_noise(random_bits):
    """Return the noise in float64, which is up to 64 times slower than float32."""
    return -tl.log(-tl.log(((random_bits >> 12).to(tl.float64) + 0.5) * 2.0**-52))


@triton.jit
def estimate_gumbel_noise(random_bits):
    """Return the noise in float32, within 2e-5."""
    high_bits = (random_bits >> 32).to(tl.uint32)
    low_bits = (random_bits.to(tl.uint32) >> 12).to(tl.float32) + 0.5
    uniform = high_bits.to(tl.float32) * 2.0**-32 + low_bits * 2.0**-52
    # High noise needs 1 - uniform, whose digits a float32 near 1 lacks. Its logarithm is then a series.
    rest = (high_bits ^ 0xFFFFFFFF).to(tl.float32) * 2.0**-32 + (-low_bits + 2.0**20) * 2.0**-52
    series = rest * tl.fma(rest, tl.fma(rest, tl.fma(rest, 1 / 4, 1 / 3), 1 / 2), 1.0)
    return -_estimate_log(tl.where(rest < 1 / 32, series, -_estimate_log(uniform)))


@triton.jit
def _estimate_log(values):
    """On a GPU, the error is at most 2**-21.41 from 0.5 to 2, and 3 ulp elsewhere. `tl.log` takes 20 instructions."""
    return tl.log(values) if IS_INTERPRETED else libdevice.fast_logf(values)
