"""Collects the rule for each of transformers' tensors, and checks the stored tensors that the rules read."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from specd.checkpoint.gguf.architectures.rules import IndexMap, MatrixRule, VectorRule, keep_indices
from specd.checkpoint.gguf.header import GgufHeader


@dataclass(frozen=True, slots=True)
class Projection:
    """A linear module with `size` outputs."""

    target: str
    source: str
    size: int
    map_rows: IndexMap = keep_indices


@dataclass(frozen=True, slots=True)
class TensorMapper:
    """Maps the tensors of the model, or of one layer. A source is named as in GGUF, and a target as in transformers.

    Its methods raise ValueError if a source is absent or has an unsuitable shape.
    """

    header: GgufHeader
    source_prefix: str = ""
    target_prefix: str = ""
    # Shared with the mappers of the layers, by complete name.
    rules: dict[str, MatrixRule | VectorRule] = field(default_factory=dict)
    consumed_names: set[str] = field(default_factory=set)  # of the stored tensors that are accounted for

    def select_layer(self, index: int) -> "TensorMapper":
        return replace(self, source_prefix=f"blk.{index}.", target_prefix=f"model.layers.{index}.")

    def has_tensor(self, source: str) -> bool:
        return self.source_prefix + source in self.header.tensors

    def get_shape(self, source: str, *expected_shape: int | None) -> tuple[int, ...]:
        """Return the shape of `source`, which must match `expected_shape`. None matches every size."""
        name = self.source_prefix + source
        if name not in self.header.tensors:
            raise ValueError(f"it lacks the tensor {name}")
        shape = self.header.tensors[name].shape
        shape = (1,) * (len(expected_shape) - len(shape)) + shape  # llama-quantize omits leading axes of size 1
        if len(shape) > len(expected_shape) or any(
            not size or expected not in (None, size) for size, expected in zip(shape, expected_shape, strict=True)
        ):
            expected_text = ", ".join(str(size or "any") for size in expected_shape)
            raise ValueError(f"its tensor {name} has the shape {shape}, but its header implies ({expected_text})")
        return shape

    def get_row_count(self, source: str) -> int:
        return self.get_shape(source, None, None)[0]

    def consume_tensors(self, *sources: str) -> tuple[str, ...]:
        """Record that `sources` are accounted for, and return their complete names."""
        names = tuple(self.source_prefix + source for source in sources)
        self.consumed_names.update(names)
        return names

    def add_matrix(self, target: str, shape: tuple[int, ...], *sources: str, **options: Any) -> None:
        """Add a MatrixRule with `options`. The caller has checked the shapes of `sources`."""
        self.rules[self.target_prefix + target] = MatrixRule(shape, self.consume_tensors(*sources), **options)

    def add_vector(self, target: str, shape: tuple[int, ...], *sources: str, **options: Any) -> None:
        """Add a VectorRule with `options`. The caller has checked the shapes of `sources`."""
        self.rules[self.target_prefix + target] = VectorRule(shape, self.consume_tensors(*sources), **options)

    def map_matrices(self, sources_by_target: Mapping[str, str], **options: Any) -> None:
        """Map the weights of modules, each with its stored shape."""
        for target, source in sources_by_target.items():
            shape = self.get_shape(f"{source}.weight", None, None)
            self.add_matrix(f"{target}.weight", shape, f"{source}.weight", **options)

    def map_vector(self, target: str, source: str, **options: Any) -> None:
        self.add_vector(target, self.get_shape(source, None), source, **options)

    def map_norms(self, sources_by_target: Mapping[str, str], offset: float = 0.0) -> None:
        for target, source in sources_by_target.items():
            self.map_vector(f"{target}.weight", f"{source}.weight", offset=offset)

    def map_optional_vector(self, target: str, source: str, size: int, default: float = 0.0) -> None:
        """Map `source` if the file has it. Otherwise every element is `default`."""
        if self.has_tensor(source):
            self.map_vector(target, source)
        else:
            self.add_vector(target, (size,), offset=default)

    def map_projections(self, fused_source: str, projections: list[Projection], has_bias: bool = False) -> None:
        """Map modules that the file stores separately, or as the rows of `fused_source`. An absent bias is 0."""
        sizes = [projection.size for projection in projections]

        def locate_rows(index: int, suffix: str) -> tuple[str, int, int]:
            """Return the tensor that has a projection's rows, its expected row count, and the first of those rows."""
            if self.has_tensor(fused_source + suffix):
                return fused_source + suffix, sum(sizes), sum(sizes[:index])
            return projections[index].source + suffix, sizes[index], 0

        for index, projection in enumerate(projections):
            target, size, map_rows = projection.target, projection.size, projection.map_rows
            source, row_count, first_row = locate_rows(index, ".weight")
            _, column_count = self.get_shape(source, row_count, None)
            self.add_matrix(f"{target}.weight", (size, column_count), source, map_rows=map_rows, first_row=first_row)
            source, row_count, first_row = locate_rows(index, ".bias")
            if has_bias and self.has_tensor(source):
                self.get_shape(source, row_count)
                self.add_vector(f"{target}.bias", (size,), source, map_indices=map_rows, first_index=first_row)
            elif has_bias:
                self.add_vector(f"{target}.bias", (size,))

    def map_concatenation(self, target: str, row_counts: Mapping[str, int], map_rows: IndexMap = keep_indices) -> None:
        """Map a module whose rows are those of the modules that are the keys of `row_counts`."""
        column_count = None
        for source, row_count in row_counts.items():
            column_count = self.get_shape(f"{source}.weight", row_count, column_count)[1]
        assert column_count
        sources = (f"{source}.weight" for source in row_counts)
        self.add_matrix(f"{target}.weight", (sum(row_counts.values()), column_count), *sources, map_rows=map_rows)
