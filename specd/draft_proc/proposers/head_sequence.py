"""One sequence in the KV cache of a draft head, which has a row for each position whose target state it received.

States are missing after a prefix-cache hit or a restart, and in the middle of a long prompt. The rows on both sides of
such a gap become adjacent, which can only lower the acceptance rate.
"""

from collections.abc import Iterable, Sequence
from typing import Any

from specd.backends.protocol import HeadBackend
from specd.draft_proc.proposers.model_sequence import ModelSequence
from specd.draft_proc.proposers.state_cache import HiddenStateCache, StateKey, compute_prefix_hashes
from specd.draft_proc.tree import DraftNode, DraftTree
from specd.ipc.messages import OpenSequence
from specd.worker.hidden_states import decode_states, is_state_kept
from specd.worker.prefix_cache import PrefixCache


class HeadSequence(ModelSequence[DraftNode]):
    """The row of position p may depend on the token at p + 1, so `slot.token_ids` has the prefix hash up to that."""

    def __init__(
        self,
        backend: HeadBackend,
        prefix_cache: PrefixCache,
        state_cache: HiddenStateCache,
        tree: DraftTree,
        message: OpenSequence,
    ) -> None:
        self._prefix_hashes = compute_prefix_hashes(tree.token_ids)
        positions = {row_hash: position for position, row_hash in enumerate(self._prefix_hashes[1:-1])}
        slot = prefix_cache.allocate_subsequence(positions, message.cache_salt)
        super().__init__(backend, slot, tree, message.sampling_params)
        self._head = backend
        self._state_cache = state_cache
        self._next_position = positions[slot.token_ids[-1]] + 1 if slot.token_ids else 0  # earlier ones are decided
        self._pending_positions: list[int] = []  # of the slot's rows that are not computed yet
        self._last_count = 0  # as of the last `add_states`

    @property
    def num_prefill_tokens(self) -> int:
        return max(0, min(len(self._pending_positions), self._last_count) - 1)

    @property
    def has_root_row(self) -> bool:
        """Whether the slot's last row is that of the position before the root. A head cannot draft without it."""
        return self.slot.token_ids[-1:] == self._prefix_hashes[-1:]

    def commit_path(self, path: Sequence[DraftNode]) -> None:
        self._prefix_hashes += compute_prefix_hashes([node.token_id for node in path[1:]], self._prefix_hashes[-1])
        self._computed_nodes = {}

    def add_states(self, hidden_states: Iterable[tuple[int, bytes]], last_count: int) -> None:
        """Cache `hidden_states`, and add a row for each new position whose state is cached, from any sequence.

        Of the rows that are pending, a step will compute only the first ones of the sequence and the `last_count` last.
        """
        for position, state in hidden_states:
            self._state_cache.add_state(self._get_key(position), state)
        self._last_count = last_count
        new_positions = range(self._next_position, len(self._prefix_hashes) - 1)
        self._next_position = new_positions.stop
        self._append_rows(new_positions)

    def prune_rows(self) -> None:
        """Drop the pending rows that have since left the end of the sequence, or whose states were evicted."""
        positions = self._pending_positions
        self._pending_positions = []
        del self.slot.token_ids[self.slot.num_computed_tokens :]
        self._append_rows(positions)

    def _append_rows(self, positions: Iterable[int]) -> None:
        for position in positions:
            if is_state_kept(position, self._next_position, self._last_count) and self._get_state(position):
                self._pending_positions.append(position)
                self.slot.token_ids.append(self._prefix_hashes[position + 1])

    def _is_expandable(self, node: DraftNode) -> bool:
        """Return whether the head has expanded the parent of `node` since the last commit, but not `node` itself."""
        return node not in self._computed_nodes and (node.parent is None or node.parent in self._computed_nodes)

    def _project_pending_states(self, row_count: int) -> Any:
        """Return the head's input states for the first `row_count` pending rows."""
        states = [self._get_state(position) for position in self._pending_positions[:row_count]]
        return self._head.project_states(decode_states(states))

    def _get_state(self, position: int) -> bytes:
        return self._state_cache.get_state(self._get_key(position))

    def _get_key(self, position: int) -> StateKey:
        return self.slot.cache_salt, self._prefix_hashes[position]
