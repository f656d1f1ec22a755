"""Writes the packed weights of a checkpoint, which are the cpu backend's compiled artifacts."""

import json
import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from specd.backends.artifacts.manifest import Platform
from specd.backends.cpu import weight_layout as layout
from specd.backends.cpu.calibration import calibrate_smoothing
from specd.backends.cpu.isa import describe_instruction_set
from specd.backends.cpu.memory_estimate import estimate_head_memory, estimate_memory
from specd.backends.cpu.packing import PackedArray, plan_head_arrays, plan_packed_arrays
from specd.backends.native import array_names
from specd.backends.native.stored_types import is_quantized
from specd.backends.protocol import ModelSpec
from specd.checkpoint.gguf.ggml_encodings import WIDENED_TYPES
from specd.checkpoint.tensors import PRECISIONS
from specd.utils.progress import ProgressCallback
from specd.utils.system import validate_disk_space

HUGE_PAGE_BYTES = 2 << 20
SMOOTHED_FORMATS = ("int8", "int4")


def get_platform(spec: ModelSpec) -> Platform:
    """Return what the packed weights of `spec` depend on. Manifests store these keys."""
    hardware = {"the instruction set": describe_instruction_set()}
    has_blocks = any(is_quantized(checkpoint.config) for checkpoint in spec.list_checkpoints())
    layout_label = layout.get_layout_label(spec.weights, has_blocks)
    return Platform(hardware, {"the weight layout": layout_label})


def build_weights(spec: ModelSpec, directory: Path, report_progress: ProgressCallback) -> None:
    """Pack the weights of `spec` into `directory`. Those of SMOOTHED_FORMATS are first packed for calibration.

    A draft head is not calibrated, since it cannot run without its target.
    """
    checkpoint = spec.checkpoint
    if spec.head_target:
        target = spec.head_target.open_checkpoint()
        arrays = plan_head_arrays(checkpoint, target, spec.weights)
        estimate = estimate_head_memory(checkpoint, target, spec.weights)
    else:
        arrays = plan_packed_arrays(checkpoint, spec.weights)
        file_bytes = sum((checkpoint.directory / file).stat().st_size for file in checkpoint.list_weight_files())
        estimate = estimate_memory(checkpoint, spec.weights, file_bytes)
    validate_disk_space([(directory, estimate.disk_bytes)])
    _log_conversions(spec, arrays)
    if not spec.head_target and any(array.format_name in SMOOTHED_FORMATS for array in arrays):
        tracked_arrays = _track_progress(arrays, "packing weights for calibration", report_progress)
        _write_arrays(directory, tracked_arrays, spec.thread_count)
        smoothing = calibrate_smoothing(spec, directory, report_progress)
        arrays = [
            replace(array, smoothing=smoothing[array.name]) if array.format_name in SMOOTHED_FORMATS else array
            for array in arrays
        ]
    _write_arrays(directory, _track_progress(arrays, "packing weights", report_progress), spec.thread_count)


def _log_conversions(spec: ModelSpec, arrays: Iterable[PackedArray]) -> None:
    """Log each quantized type that is packed in another format, or with wider codes, than the checkpoint stores."""
    conversions = set()
    for array in filter(lambda array: array.is_matrix, arrays):
        for dtype in {source.dtype for source in array.sources} - PRECISIONS.keys():
            if not array.block_format:
                conversions.add(f"{dtype} to {array.format_name}")
            elif dtype in WIDENED_TYPES:
                bits = 8 * array.block_format.encoding.bytes_per_weight
                conversions.add(f"{dtype} to {bits:.1f} bits with the same values")
    if conversions:
        logging.getLogger("specd").warning(
            "Converting the weights of %s: %s.", spec.name, "; ".join(sorted(conversions))
        )


def _track_progress(
    arrays: Sequence[PackedArray], stage: str, report_progress: ProgressCallback
) -> Iterator[PackedArray]:
    for index, array in enumerate(arrays):
        report_progress(stage, index / len(arrays))
        yield array


def _write_arrays(directory: Path, arrays: Iterable[PackedArray], thread_count: int) -> None:
    index: dict[str, Any] = {}
    weights_path = directory / layout.WEIGHTS_FILE
    weights_path.unlink(missing_ok=True)  # the calibration's file may still be mapped, so it must not be truncated
    with weights_path.open("wb") as file:
        buffer = bytearray()

        def append_array(name: str, format_name: str, chunks: Iterable[NDArray[Any]]) -> None:
            start = file.tell() + len(buffer)
            for chunk in chunks:
                buffer.extend(chunk.data.cast("B"))
                # A file that is written in multiples of a huge page can be cached and mapped in huge pages.
                write_size = len(buffer) // HUGE_PAGE_BYTES * HUGE_PAGE_BYTES
                file.write(buffer[:write_size])
                del buffer[:write_size]
            index[name] = {"format": format_name, "start": start, "end": file.tell() + len(buffer)}

        for array in arrays:
            if array.smoothing is not None:
                append_array(array.name + array_names.SMOOTHING_SUFFIX, "float32", [array.smoothing])
            if array.block_format and array.block_format.input_orders:
                input_orders = np.frombuffer(array.block_format.input_orders, np.int32)
                append_array(array.name + array_names.INPUT_ORDER_SUFFIX, "int32", [input_orders])
            append_array(array.name, array.format_name, array.iterate_bytes(thread_count))
        file.write(buffer)
    (directory / layout.INDEX_FILE).write_text(json.dumps(index))
