"""The bookkeeping for the states of the gated delta nets.

A state cannot be rolled back. So a slot has one state, at its commit length, and a record for each later token. A
forward pass replays records on the state, and rollback only drops them. Slots share records, which never change, and
share a state until one of them advances it.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from specd.backends.block_pool import BlockPool
from specd.backends.protocol import ROOT_INDEX, Span
from specd.models.config import DeltaNetConfig

ZERO_STATE = 0


class RecurrentCapacity(NamedTuple):
    """A record id below `max_rows` is a row of the current pass, in a buffer that the next layer overwrites.

    The stored records follow. The first of them, like ZERO_STATE, has the zeros before a sequence's first token.
    """

    state_count: int
    record_count: int
    max_rows: int
    max_pending_tokens: int  # the most that a slot holds beyond its commit length, between passes


class SpanNodes(NamedTuple):
    """All uncommitted tokens of a span's slot: those that earlier passes computed, then the span's rows."""

    source_state: int
    destination_state: int
    computed_count: int
    commit_count: int  # this many first nodes are a chain, which advances the state
    first_row: int
    records: list[int]  # by node
    parents: list[int]  # by node; ROOT_INDEX for a child of the source state
    tap_records: list[tuple[int, ...]]  # by row: the records with the convolution's inputs; the last is the row


@dataclass(frozen=True, slots=True)
class RecurrentSlot:
    """Holds a reference to its state and to each of its records."""

    state: int
    commit_length: int
    records: list[int]  # of the last committed tokens that the convolution needs, then by cache location


class RecurrentCache(ABC):
    """Reference-counts the states and the records of each slot. A subclass stores them."""

    needs_snapshots = True

    def __init__(self, nets: dict[int, DeltaNetConfig], slot_count: int, capacity: RecurrentCapacity) -> None:
        self.layer_indices = list(nets)
        self._history_length = len(nets[self.layer_indices[0]].convolution_taps) - 1
        self._max_pending_tokens = capacity.max_pending_tokens
        self._state_pool = BlockPool(capacity.state_count, ZERO_STATE)
        self._record_pool = BlockPool(capacity.record_count, capacity.max_rows)
        # These references are never released, so the zeros always count as shared and are never written.
        zero_records = [self._record_pool.allocate()] * self._history_length
        self._empty_slot = RecurrentSlot(self._state_pool.allocate(), 0, zero_records)
        self._slots = [self._retain_slot(self._empty_slot) for _ in range(slot_count)]
        self._replaced_slots: list[RecurrentSlot] = []

    @abstractmethod
    def write_batch(self, spans: Sequence[SpanNodes]) -> None:
        """Describe the spans of the next forward pass to the kernels."""

    def can_allocate(self, spans: Sequence[Span]) -> bool:
        """Return whether there is a free record for each row that stays uncommitted, or that a convolution needs."""
        record_count = 0
        for span in spans:
            uncommitted_count = span.start + len(span.token_ids) - span.get_commit_length()
            record_count += min(span.num_scheduled_tokens, self._history_length + uncommitted_count)
        return record_count <= self._record_pool.free_count

    def begin_pass(self, spans: Sequence[Span]) -> None:
        """Until the pass ends, its slots hold both their old and their new states and records."""
        span_nodes = []
        first_row = 0
        for span in spans:
            span_nodes.append(self._add_span(span, first_row))
            first_row += span.num_scheduled_tokens
        self.write_batch(span_nodes)

    def end_pass(self, spans: Sequence[Span]) -> None:
        while self._replaced_slots:
            self._release_slot(self._replaced_slots.pop())

    def can_continue(self, slot: int, num_tokens: int) -> bool:
        return self._slots[slot].commit_length <= num_tokens

    def share_prefix(self, source_slot: int, slot: int, num_tokens: int) -> None:
        source = self._slots[source_slot] if num_tokens else self._empty_slot
        self._replace_slot(slot, source, source.records[: self._get_record_index(source, num_tokens)])

    def compact_tree(self, slot: int, start: int, node_indices: Sequence[int]) -> None:
        source = self._slots[slot]
        # The tree's first nodes may be committed already, and so be among those that the convolution needs, or gone.
        tree_index = self._get_record_index(source, start)
        committed_count = max(0, source.commit_length - start)
        kept_records = [source.records[tree_index + node_index] for node_index in node_indices[committed_count:]]
        self._replace_slot(slot, source, source.records[: tree_index + committed_count] + kept_records)

    def free_slot(self, slot: int) -> None:
        self.share_prefix(slot, slot, 0)

    def _add_span(self, span: Span, first_row: int) -> SpanNodes:
        """Replace the slot of `span` by what it holds after the pass, and return its nodes."""
        slot = self._slots[span.slot]
        history_length = self._history_length
        pending_count = span.start - slot.commit_length
        computed_count = pending_count + span.num_computed_tokens
        commit_count = max(0, span.get_commit_length() - slot.commit_length)
        node_count = pending_count + len(span.token_ids)
        assert history_length + computed_count <= len(slot.records) and computed_count <= self._max_pending_tokens
        assert 0 <= node_count - commit_count <= self._max_pending_tokens

        # This is indexed by node, after `history_length` entries for committed tokens.
        rows = range(first_row, first_row + span.num_scheduled_tokens)
        records = [*slot.records[: history_length + computed_count], *rows]
        parents = list(range(ROOT_INDEX, node_count - 1))
        if span.parent_indices is not None:
            parents[pending_count:] = [pending_count + parent_index for parent_index in span.parent_indices]
        tap_records = [(0, *records[:history_length])]  # by node + 1; a child drops the first of its parent's
        for parent, record in zip(parents, records[history_length:], strict=True):
            tap_records.append((*tap_records[parent + 1][1:], record))

        self._record_pool.retain(records[commit_count : history_length + computed_count])
        for index in range(max(commit_count, history_length + computed_count), len(records)):
            records[index] = self._record_pool.allocate()
        if commit_count and self._state_pool.get_reference_count(slot.state) > 1:
            state = self._state_pool.allocate()
        else:
            state = slot.state
            self._state_pool.retain([state])
        self._replaced_slots.append(slot)
        self._slots[span.slot] = RecurrentSlot(state, slot.commit_length + commit_count, records[commit_count:])
        return SpanNodes(
            slot.state, state, computed_count, commit_count, first_row,
            records[history_length:], parents, tap_records[computed_count + 1 :],
        )  # fmt: skip

    def _get_record_index(self, slot: RecurrentSlot, cache_loc: int) -> int:
        return self._history_length + cache_loc - slot.commit_length

    def _replace_slot(self, slot: int, source: RecurrentSlot, records: list[int]) -> None:
        old_slot = self._slots[slot]
        self._slots[slot] = self._retain_slot(RecurrentSlot(source.state, source.commit_length, records))
        self._release_slot(old_slot)

    def _retain_slot(self, slot: RecurrentSlot) -> RecurrentSlot:
        self._state_pool.retain([slot.state])
        self._record_pool.retain(slot.records)
        return slot

    def _release_slot(self, slot: RecurrentSlot) -> None:
        self._state_pool.release([slot.state])
        self._record_pool.release(slot.records)
