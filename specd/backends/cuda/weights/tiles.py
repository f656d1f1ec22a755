"""Chooses how a matrix product is divided among programs."""

from typing import NamedTuple

from specd.backends.cuda.capacity import ROW_BUCKETS
from specd.backends.cuda.device import get_device
from specd.backends.cuda.weights.block_layout import BLOCK_DEPTH, BlockLayout

SPLIT_ALIGNMENT = 256  # a multiple of each tile's depth, so that no tile crosses the end of a split
MAX_SPLIT_COUNT = 8
# With fewer columns, Hopper uses the older instruction, for which Triton groups quantized inputs in another order.
MIN_TILE_COLUMNS = 64
# The programs for each multiprocessor that saturate the memory bandwidth. Dequantization has more latency to hide.
MIN_OCCUPANCY = 0.7
MIN_QUANTIZED_OCCUPANCY = 1.4


class Tile(NamedTuple):
    """The work of one program."""

    rows: int
    columns: int
    depth: int
    stage_count: int
    warp_count: int


# In order of preference. A bucket takes the first that has at most its rows, and enough programs to fill the device.
HALF_TILES = (
    Tile(256, 128, 64, 3, 8),
    Tile(128, 128, 64, 4, 4),
    Tile(128, 64, 64, 5, 4),
    Tile(64, 64, 128, 4, 4),
    Tile(32, 64, 128, 4, 4),
    Tile(16, 64, 128, 5, 4),
)
FLOAT32_TILES = (Tile(64, 64, 32, 3, 4), Tile(16, 64, 32, 4, 4))
QUANTIZED_TILES = (
    Tile(128, 128, BLOCK_DEPTH, 3, 8),
    Tile(64, 64, BLOCK_DEPTH, 4, 4),
    Tile(32, 64, BLOCK_DEPTH, 4, 4),
    Tile(16, 64, BLOCK_DEPTH, 5, 4),
)


def choose_split_depth(layout: BlockLayout | None, column_count: int, depth: int) -> int:
    """Return the inputs of each partial sum. Prefill pays for each split, so there are only enough to fill decode."""
    min_program_count = (MIN_QUANTIZED_OCCUPANCY if layout else MIN_OCCUPANCY) * get_device().multiprocessor_count
    split_count = 1
    while split_count < MAX_SPLIT_COUNT and split_count * -(-column_count // MIN_TILE_COLUMNS) < min_program_count:
        split_count *= 2
    return align_split_depth(-(-depth // split_count))


def align_split_depth(depth: int) -> int:
    return -(-depth // SPLIT_ALIGNMENT) * SPLIT_ALIGNMENT


def choose_tiles(layout: BlockLayout | None, item_bytes: int, column_count: int | None) -> dict[int, Tile]:
    """Return the tile of each row bucket. `column_count` is that of all splits, or None for experts."""
    device = get_device()
    if not device.is_gpu:  # the interpreter's time depends mostly on the number of programs and iterations
        return {bucket: Tile(min(bucket, 128), 128, BLOCK_DEPTH, 1, 4) for bucket in ROW_BUCKETS}
    tiles = QUANTIZED_TILES if layout else FLOAT32_TILES if item_bytes == 4 else HALF_TILES

    def choose_tile(bucket: int) -> Tile:
        for tile in (tile for tile in tiles if tile.rows <= bucket):
            min_columns = MIN_OCCUPANCY * device.multiprocessor_count * tile.columns * tile.rows / bucket
            if column_count is None or column_count >= min_columns:
                break
        weight_bytes = layout.bytes_per_weight if layout else item_bytes
        stage_bytes = int(tile.depth * (tile.rows * item_bytes + tile.columns * weight_bytes))
        return tile._replace(stage_count=min(tile.stage_count, device.shared_memory_bytes // stage_bytes))

    return {bucket: choose_tile(bucket) for bucket in ROW_BUCKETS}
