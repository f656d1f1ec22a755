"""The hidden states that the target has yet to send to a draft head."""

from collections.abc import Sequence
from typing import NamedTuple

from specd.backends.protocol import HiddenStateBackend
from specd.worker.hidden_states import FIRST_STATE_COUNT, LAST_STATE_COUNT, encode_state, is_state_kept


class HiddenStateBuffer:
    """One sequence's states. Their size is bounded, however long the prompt is and the draft process takes."""

    def __init__(self) -> None:
        self._states: dict[int, bytes] = {}  # by position

    def add_states(self, states: dict[int, bytes], sequence_length: int) -> None:
        """Add encoded `states`, by position, of a sequence that has `sequence_length` tokens."""
        self._states |= states
        if len(self._states) > FIRST_STATE_COUNT + LAST_STATE_COUNT:
            self._states = {
                position: state
                for position, state in self._states.items()
                if is_state_kept(position, sequence_length - 1)
            }

    def drain_states(self) -> tuple[tuple[int, bytes], ...]:
        """Remove and return the (position, encoded state) pairs."""
        states = tuple(self._states.items())
        self._states.clear()
        return states


class CommittedRows(NamedTuple):
    """The rows of a forward pass that hold one sequence's committed tokens, from position `start` on."""

    buffer: HiddenStateBuffer
    start: int
    rows: Sequence[int]
    sequence_length: int


def keep_states(backend: HiddenStateBackend, sequences: Sequence[CommittedRows]) -> None:
    """Add the states that are kept to each buffer. Only those are read from `backend`, in one transfer."""
    kept_rows = [
        {position: row for position, row in enumerate(rows, start) if is_state_kept(position, sequence_length - 1)}
        for _, start, rows, sequence_length in sequences
    ]
    if all_rows := [row for rows in kept_rows for row in rows.values()]:
        states = map(encode_state, backend.get_hidden_states()[all_rows])
        for sequence, rows in zip(sequences, kept_rows, strict=True):
            sequence.buffer.add_states({position: next(states) for position in rows}, sequence.sequence_length)
