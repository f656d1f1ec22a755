"""Reference-counted blocks of a preallocated array, such as the pages of a KV cache."""

from collections.abc import Iterable


class BlockPool:
    """Allocates the indices from `first_index` to `first_index + block_count`."""

    def __init__(self, block_count: int, first_index: int = 0) -> None:
        self._reference_counts: dict[int, int] = {}
        self._free_blocks = list(reversed(range(first_index, first_index + block_count)))

    @property
    def free_count(self) -> int:
        return len(self._free_blocks)

    def get_reference_count(self, block: int) -> int:
        return self._reference_counts[block]

    def allocate(self) -> int:
        block = self._free_blocks.pop()
        self._reference_counts[block] = 1
        return block

    def retain(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            self._reference_counts[block] += 1

    def release(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            self._reference_counts[block] -= 1
            if not self._reference_counts[block]:
                self._free_blocks.append(block)  # last in, first out, so that resident memory is reused first
