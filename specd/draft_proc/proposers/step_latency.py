"""Estimates the latency of the draft model's steps."""

IDLE_DISCOUNT = 0.98  # for each draft request since the last measured step


class StepLatencyModel:
    """A step of up to `step_token_count` tokens has a fixed latency, and each further token adds to it.

    Only a step can correct an estimate, so a stall must not disable the draft model permanently. Estimates therefore
    rise slowly and fall quickly, and are discounted further with each request until a step is measured.
    """

    def __init__(self, step_seconds: float, step_token_count: int) -> None:
        self._step_token_count = step_token_count
        self._step_seconds = step_seconds
        self._seconds_per_token = step_seconds / (2 * step_token_count)
        self._discount = 1.0

    def estimate_step_seconds(self, token_count: int) -> float:
        extra_token_count = max(0, token_count - self._step_token_count)
        return self._discount * (self._step_seconds + extra_token_count * self._seconds_per_token)

    def estimate_prefill_seconds(self, token_count: int) -> float:
        return self._discount * token_count * self._seconds_per_token

    def apply_idle_discount(self) -> None:
        self._discount *= IDLE_DISCOUNT

    def record_step(self, token_count: int, seconds: float) -> None:
        self._discount = 1.0
        if token_count <= 2 * self._step_token_count:
            self._step_seconds = _update_estimate(self._step_seconds, seconds)
        elif token_count > 4 * self._step_token_count:
            self._seconds_per_token = _update_estimate(self._seconds_per_token, seconds / token_count)


def _update_estimate(estimate: float, measurement: float) -> float:
    window = 3 if measurement < estimate else 8
    return estimate + (min(measurement, 2 * estimate) - estimate) / window
