"""Prefix caching for both workers: tracks the tokens in each slot of a backend, and evicts idle prefixes.

If the backend needs snapshots, one is taken at the end of each prompt, and where it diverges from another. A snapshot
is an idle slot like any other.
"""

import itertools
from collections.abc import Container, Sequence
from dataclasses import dataclass, field

from specd.backends.protocol import SNAPSHOT_TAIL_TOKENS, Backend, Span

COMPARISON_BLOCK_SIZE = 128  # comparing slices is several times faster than a loop over their tokens


@dataclass(eq=False, slots=True)
class Slot:
    """One sequence's part of the KV cache."""

    index: int
    cache_salt: int  # a prefix is reused only under the same salt
    token_ids: list[int]  # shared with the slot's owner, which only appends to it
    num_computed_tokens: int  # the first tokens, whose keys and values are in the slot
    snapshot_lengths: list[int] = field(default_factory=list)  # ascending; the snapshots that are yet to be taken

    def limit_prefill_end(self, end: int) -> int:
        """Return the end of a prefill chunk that stops at `end`, or at the next snapshot if that is earlier."""
        return min([end, *self.snapshot_lengths])

    def limit_commit_length(self, length: int) -> int:
        """Return how many of the first `length` tokens to commit, so that the next snapshot gets its tail."""
        return min(length, self.snapshot_lengths[0] - SNAPSHOT_TAIL_TOKENS) if self.snapshot_lengths else length


class PrefixCache:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._empty_indices = list(reversed(range(backend.limits.slot_count)))
        self._active_slots: list[Slot] = []
        self._idle_slots: list[Slot] = []  # least recently used first

    def find_prefix(self, token_ids: list[int], cache_salt: int) -> tuple[Slot | None, int]:
        """Return the slot with the longest reusable prefix of `token_ids`, and that prefix's length.

        The last token is excluded, as its logits are needed.
        """
        limits = self._backend.limits
        slots = [*self._idle_slots, *self._active_slots] if limits.supports_prefix_copy else self._idle_slots
        best_slot = None
        best_length = 0
        for slot in slots:
            if slot.cache_salt != cache_salt:
                continue
            common_length = get_common_prefix_length(slot.token_ids, token_ids, slot.num_computed_tokens)
            length = self._backend.get_reusable_length(slot.index, common_length)
            if limits.prefers_full_prefill(length, len(token_ids)):
                continue
            if best_slot is None or length > best_length:
                best_slot = slot
                best_length = length
        return best_slot, best_length

    def allocate(self, token_ids: list[int], cache_salt: int, max_length: int | None = None) -> Slot:
        """Return a slot for `token_ids` that contains the prefix which `find_prefix` finds, of up to `max_length`."""
        source, length = self.find_prefix(token_ids if max_length is None else token_ids[: max_length + 1], cache_salt)
        limits = self._backend.limits
        slot = Slot(0, cache_salt, token_ids, length)
        if limits.needs_snapshots:  # the source stays cached, since a slot that grows does not keep its prefix reusable
            self._prepare_snapshots(slot, source)
            slot.index = self._take_index()
        elif (
            source
            and source in self._idle_slots
            and (length == source.num_computed_tokens or not limits.supports_prefix_copy)
        ):
            # Taking the source over discards none of its tokens, or is the only way to reuse them.
            self._idle_slots.remove(source)
            slot.index = source.index
        else:
            slot.index = self._take_index()
        self._backend.copy_prefix(source.index if source else slot.index, slot.index, length)
        self._active_slots.append(slot)
        return slot

    def allocate_subsequence(self, row_ids: Container[int], cache_salt: int) -> Slot:
        """Return a slot that holds exactly the longest reusable prefix whose `token_ids` are all among `row_ids`.

        This is for a draft head, whose slots skip positions, and identify each row by a hash instead of a token id.
        """
        prefixes = [
            list(itertools.takewhile(row_ids.__contains__, slot.token_ids[: slot.num_computed_tokens]))
            for slot in (*self._idle_slots, *self._active_slots)
            if slot.cache_salt == cache_salt
        ]
        slot = self.allocate([*max(prefixes, key=len, default=[]), 0], cache_salt)  # the last id is never matched
        del slot.token_ids[slot.num_computed_tokens :]
        slot.snapshot_lengths.clear()
        return slot

    def plan_shared_snapshot(self, slot: Slot, token_ids: list[int], cache_salt: int) -> None:
        """Plan a snapshot of `slot` where it diverges from `token_ids`, a prompt that has no slot yet."""
        if slot.snapshot_lengths and slot.cache_salt == cache_salt:
            _add_snapshot_length(slot, get_common_prefix_length(slot.token_ids, token_ids, slot.snapshot_lengths[-1]))

    def take_snapshots(self) -> None:
        """Copy each active slot that has reached a planned length. Call this before building the spans of a pass."""
        for slot in self._active_slots:
            while slot.snapshot_lengths and slot.snapshot_lengths[0] <= slot.num_computed_tokens:
                length = self._backend.get_reusable_length(slot.index, slot.snapshot_lengths.pop(0))
                if length and (self._empty_indices or self._idle_slots):
                    snapshot = Slot(self._take_index(), slot.cache_salt, slot.token_ids, length)
                    self._backend.copy_prefix(slot.index, snapshot.index, length)
                    self._idle_slots.append(snapshot)

    def free(self, slot: Slot) -> None:
        """Make `slot` idle. Its tokens stay cached for later sequences until they are evicted."""
        self._active_slots.remove(slot)
        self._idle_slots.append(slot)
        if self._backend.limits.needs_snapshots:  # this frees the recurrence inputs of rejected draft tokens
            slot.num_computed_tokens = self._backend.get_reusable_length(slot.index, slot.num_computed_tokens)
            self._backend.copy_prefix(slot.index, slot.index, slot.num_computed_tokens)

    def evict_to_fit(self, spans: Sequence[Span]) -> bool:
        """Evict pages of idle prefixes until a forward pass over `spans` fits, and return whether it does.

        Eviction starts at the end of a prefix, so that a preempted sequence recomputes only the evicted pages.
        """
        page_size = self._backend.limits.page_size
        while not self._backend.can_allocate(spans):
            if not self._idle_slots:
                return False
            slot = self._idle_slots[0]
            length = max(0, slot.num_computed_tokens - 1) // page_size * page_size
            slot.num_computed_tokens = self._backend.get_reusable_length(slot.index, length)
            if slot.num_computed_tokens > 0:
                self._backend.copy_prefix(slot.index, slot.index, slot.num_computed_tokens)
            else:
                self._empty_indices.append(self._idle_slots.pop(0).index)
                self._backend.free_slot(slot.index)
        return True

    def _take_index(self) -> int:
        """Return the index of an empty slot, or else evict the least recently used idle one."""
        return self._empty_indices.pop() if self._empty_indices else self._idle_slots.pop(0).index

    def _prepare_snapshots(self, slot: Slot, source: Slot | None) -> None:
        """Plan snapshots of the new `slot`: at the end of its prompt, and of its longest prefix that was seen before.

        Also mark two slots as recently used: `source`, and the shortest reusable prefix. The latter is typically a
        system prompt, which the later turns of one chat would otherwise evict.
        """
        common_lengths = {
            other: get_common_prefix_length(other.token_ids, slot.token_ids, other.num_computed_tokens)
            for other in (*self._idle_slots, *self._active_slots)
            if other.cache_salt == slot.cache_salt
        }
        _add_snapshot_length(slot, len(slot.token_ids))
        _add_snapshot_length(slot, max(common_lengths.values(), default=0))

        reusable = [
            other for other, length in common_lengths.items() if self._backend.get_reusable_length(other.index, length)
        ]
        shortest = min(reusable, key=lambda other: (common_lengths[other], other.num_computed_tokens), default=None)
        if shortest:
            self._idle_slots.sort(key=lambda other: (other is shortest, other is source))


def _add_snapshot_length(slot: Slot, length: int) -> None:
    """Plan a snapshot at `length`, unless it is almost reached, or the tail of a planned snapshot covers it."""
    # A prompt that computes its logprobs continues from one token before `length`.
    is_covered = any(0 <= planned - length < SNAPSHOT_TAIL_TOKENS for planned in slot.snapshot_lengths)
    if length > slot.num_computed_tokens + SNAPSHOT_TAIL_TOKENS and not is_covered:
        slot.snapshot_lengths = sorted([*slot.snapshot_lengths, length])


def get_common_prefix_length(cached_token_ids: list[int], token_ids: list[int], max_length: int) -> int:
    """Return how many of the first `max_length` of `cached_token_ids` match `token_ids`, without its last token."""
    max_length = min(max_length, len(token_ids) - 1)
    for start in range(0, max_length, COMPARISON_BLOCK_SIZE):
        end = min(start + COMPARISON_BLOCK_SIZE, max_length)
        if cached_token_ids[start:end] != token_ids[start:end]:
            return next(index for index in range(start, end) if cached_token_ids[index] != token_ids[index])
    return max_length
