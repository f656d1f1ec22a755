"""The latency of the target's forward pass as a function of its token count, learned from the passes that it runs.

The machine's speed drifts, and the token count varies between passes. A Kalman filter separates the two. Its state
describes the log latency as a level, which changes quickly, plus an increment between each two knots, which changes
slowly. Between knots, it is interpolated linearly.
"""

import math

import numpy as np
from numpy.typing import NDArray

from specd.backends.protocol import BackendLimits

# Standard deviations of log latency.
MIN_NOISE_STDDEV = 0.06
MAX_NOISE_STDDEV = 0.5
LEVEL_DRIFT_STDDEV = 0.04  # for each pass
INCREMENT_DRIFT_STDDEV = 0.003  # for each pass
INITIAL_INCREMENT_STDDEV = 0.2

# Beyond this knee, as on a GPU, the first few tokens of a dense model cannot differ much in latency. Sampling such
# differences would only make the first draft tokens seem expensive at random.
MAX_FINE_KNEE = 12

NOISE_WINDOW = 16  # each sample has a weight of one part in this many in the noise estimate
PROBE_THRESHOLD = 0.7  # a latency ratio is uncertain if its stddev exceeds this fraction of the noise
INCREMENT_DECAY = 0.0005  # the fraction by which each increment returns to its prior in each pass


class LatencyModel:
    def __init__(self, limits: BackendLimits, single_token_seconds: float) -> None:
        knee = limits.memory_bound_tokens
        max_tokens = limits.max_batched_tokens
        knee_multiples = [int(knee * factor) for factor in (1, 1.5, 2, 3, 4, 8)]
        knots = np.unique(np.clip([1, 2, 4, knee + 1, *knee_multiples, max_tokens], 1, max_tokens))
        increment_count = len(knots) - 1

        # The prior is nearly flat while the pass is memory-bound, and then proportional to the token count.
        memory_bound_term = 0.04 * np.minimum(knots - 1, knee) / knee
        compute_bound_term = 0.9 * np.maximum(knots - knee, 0) / knee
        # With independent choices of experts, a pass reads this multiple of one token's experts.
        expert_ratios = (1 - (1 - limits.selected_expert_fraction) ** knots) / limits.selected_expert_fraction
        expert_term = limits.expert_weight_fraction * (expert_ratios - 1)
        prior_increments = np.diff(np.log(1 + memory_bound_term + np.maximum(compute_bound_term, expert_term)))
        self._prior = np.array([math.log(single_token_seconds), *prior_increments])
        self._state = self._prior.copy()
        scales = np.ones(increment_count)  # of each increment's stddev
        if knee > MAX_FINE_KNEE and not limits.expert_weight_fraction:
            scales = np.where(knots[1:] < knee, np.diff(knots) / knee, 1.0)
        self._covariance = np.diag([MIN_NOISE_STDDEV, *INITIAL_INCREMENT_STDDEV * scales]) ** 2
        self._process_noise = np.diag([LEVEL_DRIFT_STDDEV, *INCREMENT_DRIFT_STDDEV * scales]) ** 2
        self._unit_uncertainty = np.diag([1.0, *0.3 * scales]) ** 2
        self._retention = np.array([1, *[1 - INCREMENT_DECAY] * increment_count])

        increment_weights = np.clip((np.arange(max_tokens + 1)[:, None] - knots[:-1]) / np.diff(knots), 0, 1)
        self._weights = np.hstack([np.ones((max_tokens + 1, 1)), increment_weights])  # [token count, state]
        self._noise_stddev = MIN_NOISE_STDDEV
        self._last_token_count = 1
        self._last_seconds = single_token_seconds
        self._random = np.random.default_rng(0)

    def record_pass(self, token_count: int, seconds: float) -> None:
        """Update the filter with a forward pass over `token_count` tokens that took `seconds`."""
        self._state = self._prior + self._retention * (self._state - self._prior)
        self._covariance = self._covariance * np.outer(self._retention, self._retention) + self._process_noise

        weights = self._weights[token_count]
        cross_covariance = self._covariance @ weights
        residual = math.log(seconds) - weights @ self._state
        variance = weights @ cross_covariance + self._noise_stddev**2
        if residual > 0:  # contention only ever slows a pass, so a slower pass is less informative
            variance += residual**2 / 4
        self._state += cross_covariance / variance * residual
        self._covariance -= np.outer(cross_covariance, cross_covariance) / variance

        if token_count == self._last_token_count:  # then the difference between the two passes is all noise
            noise = abs(math.log(seconds / self._last_seconds))
            noise = max(MIN_NOISE_STDDEV, min(noise, MAX_NOISE_STDDEV))
            self._noise_stddev += (noise - self._noise_stddev) / NOISE_WINDOW
        self._last_token_count = token_count
        self._last_seconds = seconds

    def add_uncertainty(self, stddev: float) -> None:
        """Allow for a change of about `stddev` in log latency that has another cause than the token count."""
        self._covariance += stddev**2 * self._unit_uncertainty

    def is_ratio_uncertain(self, token_count: int, other_token_count: int) -> bool:
        """Return whether one more pass of each size would be informative about the ratio of their latencies."""
        difference = self._weights[token_count] - self._weights[other_token_count]
        return bool(difference @ self._covariance @ difference > (PROBE_THRESHOLD * self._noise_stddev) ** 2)

    def sample_latencies(self, max_token_count: int) -> NDArray[np.float64]:
        """Return the seconds for each token count up to `max_token_count`, sampled at half the posterior's stddev.

        Acting on a sample (Thompson sampling) explores the token counts whose latency is uncertain.
        """
        noise = np.linalg.cholesky(self._covariance) @ self._random.standard_normal(len(self._state))
        log_latencies = self._weights[: max_token_count + 1] @ (self._state + noise / 2)
        latencies: NDArray[np.float64] = np.maximum.accumulate(np.exp(log_latencies))
        return latencies
