"""Opens the tensors of a head, together with those that it borrows from the target."""

from specd.checkpoint.files import Checkpoint
from specd.checkpoint.readers import open_tensors
from specd.checkpoint.tensors import StoredTensor
from specd.errors import ModelError
from specd.models.heads.common import TOKEN_OFFSETS_TENSOR, UNUSED_TENSOR_PATTERN
from specd.models.heads.config import TARGET_PREFIX, HeadConfig
from specd.models.heads.registry import is_draft_head, read_head_config


class HeadTensors:
    """The description of a head for the layouts of both checkpoints, and the tensors that it names."""

    def __init__(self, head: Checkpoint, target: Checkpoint) -> None:
        """Raise ModelError if the head has a tensor that its description does not account for."""
        self._head_reader = open_tensors(head, includes_mtp=True)
        is_separate = is_draft_head(head)
        self._target_reader = open_tensors(target) if is_separate else self._head_reader
        self.config: HeadConfig = read_head_config(head, target, self._head_reader, self._target_reader)
        if is_separate:
            used_names = dict(self.config.iterate_tensors())
            for name in self._head_reader:
                if name not in used_names and not UNUSED_TENSOR_PATTERN.fullmatch(name):
                    raise ModelError(f"The head {head.name} has the tensor {name!r}, which is not implemented.")

    def get(self, name: str, *shape: int) -> StoredTensor:
        """Return the tensor `name`. Raise ModelError unless it exists and has `shape`."""
        if name.startswith(TARGET_PREFIX):
            return self._target_reader.get(name.removeprefix(TARGET_PREFIX), *shape)
        return self._head_reader.get(name, *shape, allows_integers=name == TOKEN_OFFSETS_TENSOR)
