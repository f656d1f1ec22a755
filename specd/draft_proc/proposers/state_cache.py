"""The target's hidden states in the draft process, until a head computes them or a later sequence shares them."""

import itertools
from collections import OrderedDict
from collections.abc import Iterable

from specd.models.heads.config import STATE_CACHE_BYTES

StateKey = tuple[int, int]  # a cache salt, and the hash of the tokens up to the state's position


class HiddenStateCache:
    """Holds encoded states, all of one size, and evicts the least recently used."""

    def __init__(self) -> None:
        self._states: OrderedDict[StateKey, bytes] = OrderedDict()

    def add_state(self, key: StateKey, state: bytes) -> None:
        self._states[key] = state
        self._states.move_to_end(key)
        if len(self._states) * len(state) > STATE_CACHE_BYTES:
            self._states.popitem(last=False)

    def get_state(self, key: StateKey) -> bytes:
        """Return the state with `key`, or no bytes if there is none."""
        if key not in self._states:
            return b""
        self._states.move_to_end(key)
        return self._states[key]


def compute_prefix_hashes(token_ids: Iterable[int], previous_hash: int = 0) -> list[int]:
    """Return the hash of each prefix of `token_ids`, which follow the tokens that have `previous_hash`."""
    hashes = itertools.accumulate(token_ids, lambda prefix, token_id: hash((prefix, token_id)), initial=previous_hash)
    return list(hashes)[1:]
