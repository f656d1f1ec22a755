"""The hidden states that the target sends for a draft head: their encoding, and the positions that are kept.

A state is sent as bfloat16, the type in which heads are trained. A residual stream can overflow float16.
"""

from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

# Of the states that a head has not computed yet, only those at the two ends of the sequence are kept.
FIRST_STATE_COUNT = 16  # the first tokens are attention sinks
LAST_STATE_COUNT = 512


def is_state_kept(position: int, sequence_length: int, last_count: int = LAST_STATE_COUNT) -> bool:
    """Return whether `position` is among the first, or the `last_count` last, of `sequence_length` positions."""
    return position < FIRST_STATE_COUNT or position >= sequence_length - last_count


def encode_state(state: NDArray[Any]) -> bytes:
    return state.astype(ml_dtypes.bfloat16).tobytes()


def decode_states(encoded_states: Sequence[bytes]) -> NDArray[Any]:
    """Return a bfloat16 array with one row for each of `encoded_states`, of which there is at least one."""
    values = np.frombuffer(b"".join(encoded_states), ml_dtypes.bfloat16)
    return values.reshape(len(encoded_states), -1)
