"""Names a vector or a matrix within a checkpoint's tensor. Families fuse, interleave, stack and transpose them."""

from dataclasses import dataclass, replace

EXPERT_PLACEHOLDER = "{expert}"


@dataclass(frozen=True, slots=True)
class TensorView:
    """The values `(tensor[indices].T[row_ranges] + offset) * scale`, where each step is optional.

    An expert's view stands for those of all experts: its name has EXPERT_PLACEHOLDER, or its first index is the expert.
    """

    name: str
    stored_shape: tuple[int, ...]
    indices: tuple[int | None, ...] = ()  # for the leading axes; None keeps an axis
    is_transposed: bool = False
    row_ranges: tuple[range, ...] | None = None
    offset: float = 0.0
    scale: float = 1.0

    @property
    def axes(self) -> list[int]:
        """The stored axis for each axis of the view."""
        axis_count = len(self.stored_shape)
        axes = [axis for axis in range(axis_count) if axis >= len(self.indices) or self.indices[axis] is None]
        return axes[::-1] if self.is_transposed else axes

    @property
    def shape(self) -> tuple[int, ...]:
        row_count, *other_sizes = (self.stored_shape[axis] for axis in self.axes)
        return row_count if self.row_ranges is None else sum(map(len, self.row_ranges)), *other_sizes

    def split_rows(self, *sizes: int, group_count: int = 1) -> tuple["TensorView", ...]:
        """Return a view for each of `sizes`. The rows are `group_count` equal groups, each with a part of each view."""
        group_size = sum(sizes) // group_count
        views = []
        start = 0
        for size in sizes:
            part_size = size // group_count
            part_starts = range(start, sum(sizes), group_size)
            row_ranges = (part_starts,) if part_size == 1 else tuple(range(row, row + part_size) for row in part_starts)
            views.append(replace(self, row_ranges=row_ranges))
            start += part_size
        return tuple(views)

    def select_expert(self, expert_index: int) -> "TensorView":
        if EXPERT_PLACEHOLDER in self.name:
            return replace(self, name=self.name.replace(EXPERT_PLACEHOLDER, str(expert_index)))
        return replace(self, indices=(expert_index,))
