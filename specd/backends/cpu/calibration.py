"""Activation-aware smoothing for int8 and int4, calibrated on sequences that the model samples itself.

An input is divided by its smoothing factor, and its weights are multiplied by it. So the weights of inputs with large
activations get more of the precision.
"""

from contextlib import closing, suppress
from pathlib import Path

import msgspec
import numpy as np

from specd.backends.cpu.backend import CpuBackend
from specd.backends.cpu.buffers import FloatArray
from specd.backends.cpu.pass_builder import CalibrationSums
from specd.backends.protocol import ModelSpec, Span
from specd.models.hf_config import get_bos_token_id
from specd.utils.progress import ProgressCallback

SEQUENCE_COUNT = 8
SEQUENCE_LENGTH = 64
# Added to each input's mean square, as a fraction of the median's. An input that is small here may be large elsewhere.
MEAN_SQUARE_FLOOR = 0.1


def calibrate_smoothing(spec: ModelSpec, directory: Path, report_progress: ProgressCallback) -> dict[str, FloatArray]:
    """Run the packed weights in `directory`, and return the smoothing factors of shape [depth] by matrix name."""
    calibration_spec = msgspec.structs.replace(
        spec,
        max_context=SEQUENCE_LENGTH,
        slot_count=SEQUENCE_COUNT,
        kv_cache_tokens=SEQUENCE_COUNT * SEQUENCE_LENGTH,
        kv_cache_dtype="auto",  # the packed weights must not depend on this setting
    )
    sums: CalibrationSums = {}
    with closing(CpuBackend(calibration_spec, directory, report_progress, sums)) as backend:
        first_token_id = get_bos_token_id(spec.checkpoint.config)
        if first_token_id is None or not 0 <= first_token_id < backend.limits.vocab_size:
            first_token_id = 0
        with suppress(FloatingPointError):  # damaged weights are reported by the request that reaches them
            _sample_sequences(backend, first_token_id)
    return {name: _compute_smoothing(sums_of_squares) for name, sums_of_squares in sums.items()}


def _sample_sequences(backend: CpuBackend, first_token_id: int) -> None:
    """Decode in every slot at temperature 1, with a fixed seed."""
    random_state = np.random.RandomState(0)
    token_ids = [first_token_id] * SEQUENCE_COUNT
    for position in range(SEQUENCE_LENGTH):
        logits_output = backend.forward([Span(slot, position, [token_id]) for slot, token_id in enumerate(token_ids)])
        for row in range(SEQUENCE_COUNT):
            logits = logits_output.get_logits(row)
            token_ids[row] = int((logits + random_state.gumbel(size=len(logits))).argmax())


def _compute_smoothing(sums_of_squares: FloatArray) -> FloatArray:
    """Return the square root of each input's relative RMS, or ones if `sums_of_squares` carries no information."""
    if not np.isfinite(sums_of_squares).all():
        return np.ones_like(sums_of_squares)
    median = np.median(sums_of_squares)
    if median <= 0:
        return np.ones_like(sums_of_squares)
    return np.asarray((sums_of_squares.astype(np.float64) / median + MEAN_SQUARE_FLOOR) ** 0.25, np.float32)
