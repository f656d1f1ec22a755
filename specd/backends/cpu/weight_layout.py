"""The version and the file names of packed weights. Users keep these files in compiled directories."""

# By the `weights` setting. Increase one with any change to its packed bytes or the index. Directories of other versions
# are then rebuilt.
LAYOUT_VERSIONS = {"original": 1, "bf16": 1, "int12": 2, "int8": 2, "int4": 2}
# Of the blocks, parts and tables that only quantized checkpoints have. It applies with any `weights` setting.
BLOCK_LAYOUT_VERSION = 1
# Release 0.1.0 identified version 1 by a digest of its source files, and its manifests must still match.
_MANIFEST_LABELS = {1: "497e9654dd45f7f1"}

WEIGHTS_FILE = "weights.bin"
INDEX_FILE = "index.json"  # maps each array's name to its "format", and its "start" and "end" byte in WEIGHTS_FILE

# For a quantized matrix whose blocks no kernel multiplies, such as FP8. Its error is far below that of any 8-bit type.
CONVERTED_FORMAT = "int12"


def get_layout_label(weight_format: str, is_quantized: bool) -> str:
    """Return the layout version of `weight_format` as manifests store it, for a checkpoint that `is_quantized`."""
    version = LAYOUT_VERSIONS[weight_format]
    if is_quantized:
        return f"version {version}.{LAYOUT_VERSIONS[CONVERTED_FORMAT]}.{BLOCK_LAYOUT_VERSION}"
    return _MANIFEST_LABELS.get(version, f"version {version}")
