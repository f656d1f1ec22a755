"""The phases that a thread pool runs, and how their numbers of work items follow from the current batches."""

from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from specd.backends.cpu.capacity import MAX_ROWS
from specd.backends.cpu.thread_pool import KernelPhase


class PhaseList:
    def __init__(self) -> None:
        self.phases: list[KernelPhase] = []
        self._count_arrays: list[NDArray[np.int64]] = []
        self._terms: list[tuple[int, int, int]] = []  # for each phase: the index of its count, a limit and a factor

    def add_counts(self, counts: NDArray[np.int64]) -> int:
        """Register the counts of a batch, and return the index by which `append` refers to the first."""
        self._count_arrays.append(counts)
        return sum(map(len, self._count_arrays[:-1]))

    def append(self, phase: KernelPhase, count_index: int, multiplier: int, max_count: int = MAX_ROWS) -> None:
        """Add a phase with `multiplier * min(count, max_count)` work items."""
        self.phases.append(phase)
        self._terms.append((count_index, max_count, multiplier))

    def get_item_counts(self) -> NDArray[np.int64]:
        """Return the number of work items of each phase. No phase may be added afterwards."""
        count_indices, max_counts, multipliers = self._term_columns
        counts = np.concatenate(self._count_arrays)[count_indices]
        item_counts: NDArray[np.int64] = np.minimum(counts, max_counts) * multipliers
        return item_counts

    @cached_property
    def _term_columns(self) -> tuple[NDArray[np.int64], ...]:
        return tuple(np.array(self._terms, np.int64).T.copy())
