"""Opens the tensors of a checkpoint in any format."""

from specd.checkpoint.files import Checkpoint
from specd.checkpoint.gguf.checkpoint import GgufCheckpoint
from specd.checkpoint.pickled.reader import open_pickled_tensors
from specd.checkpoint.safetensors_reader import SafetensorsReader
from specd.checkpoint.tensors import TensorReader


def open_tensors(checkpoint: Checkpoint, includes_mtp: bool = False) -> TensorReader:
    """Return the tensors of `checkpoint`, under transformers' names and shapes. Only the headers are read.

    The MTP block of a GGUF file is translated only if `includes_mtp`, so that a defect in it does not affect the model.
    """
    if isinstance(checkpoint, GgufCheckpoint):
        from specd.checkpoint.gguf.translation import open_gguf_tensors  # the gguf package is slow to import

        return open_gguf_tensors(checkpoint, includes_mtp)
    return open_pickled_tensors(checkpoint) if checkpoint.is_pickled else SafetensorsReader(checkpoint)
