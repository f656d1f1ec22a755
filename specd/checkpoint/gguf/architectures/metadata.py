"""Reads an architecture's metadata keys with their types checked, and finds those that no translation has read."""

import math
from collections.abc import Mapping
from typing import Any

# These do not affect the logits of text. Most repeat a size that the shapes of the tensors have.
INERT_KEYS = (
    "attention.layer_norm_epsilon",
    "deepstack_mapping",
    "expert_feed_forward_length",
    "expert_shared_feed_forward_length",
    "feed_forward_length",
    "n_deepstack_layers",
    "rope.dimension_sections",
    "rope.scaling.finetuned",
    "rope.scaling.original_context_length",
    "rope.section_order",
    "ssm.conv_kernel",
    "ssm.group_count",
    "ssm.inner_size",
    "ssm.state_size",
    "ssm.time_step_rank",
    "tensor_data_layout",
    "vocab_size",
)
# The values at which a key has no effect, in an architecture that does not translate it.
NEUTRAL_VALUES: dict[str, tuple[object, ...]] = {
    "attention.causal": (True,),
    "attention.sliding_window": (0,),
    "attn_logit_softcapping": (0,),
    "expert_count": (0,),
    "expert_gating_func": (0, 1),  # unset, or softmax
    "expert_group_count": (0, 1),
    "expert_group_used_count": (0, 1),
    "expert_used_count": (0,),
    "expert_weights_norm": (True,),
    "expert_weights_scale": (0, 1),
    "final_logit_softcapping": (0,),
    "pooling_type": (0,),
    "rope.scaling.attn_factor": (1,),
    "rope.scaling.yarn_ext_factor": (1,),
}
HADAMARD_PREFIX = "prism.hadamard."  # of the keys of a file whose matrices expect rotated inputs
MAX_PRINTED_LENGTH = 40


class ArchitectureMetadata:
    """The keys that start with the architecture's name, without that prefix.

    A getter returns `default` for an absent key. It raises ValueError if there is none, or if the value is invalid.
    """

    def __init__(self, metadata: Mapping[str, Any], architecture: str) -> None:
        self._metadata = metadata
        self._prefix = f"{architecture}."
        self._read_keys: set[str] = set()

    def find_value(self, key: str) -> Any:
        self._read_keys.add(key)
        return self._metadata.get(self._prefix + key)

    def get_size(self, key: str, default: int | None = None, minimum: int = 1) -> int:
        """Return an integer, which the file may repeat for each layer."""
        value = self._get_value(key, default)
        if isinstance(value, list) and value and value.count(value[0]) == len(value):
            value = value[0]
        if type(value) is not int or value < minimum:
            raise self.make_error(key, f"must be one integer of at least {minimum}")
        return value

    def get_count(self, key: str) -> int:
        """Return an integer that is 0 if the model lacks the feature."""
        return self.get_size(key, default=0, minimum=0)

    def get_float(self, key: str, default: float | None = None) -> float:
        """Return a positive number. As in llama.cpp, 0 stands for `default`."""
        value = self._get_value(key, default)
        if value == 0 and default is not None:
            return default
        if type(value) not in (int, float) or not 0 < value < math.inf:
            raise self.make_error(key, "must be a positive number")
        return float(value)

    def get_flag(self, key: str, default: bool) -> bool:
        value = self._get_value(key, default)
        if value not in (False, True):
            raise self.make_error(key, "must be true or false")
        return bool(value)

    def get_layer_values(self, key: str, layer_count: int, default: list[int] | None = None) -> list[int]:
        """Return an integer or a boolean for each layer. The file may store one value for all."""
        value = self._get_value(key, default)
        values = value[:layer_count] if isinstance(value, list) else [value] * layer_count
        if len(values) < layer_count or not all(isinstance(item, int) for item in values):
            raise self.make_error(key, f"must have an integer or a boolean for each of {layer_count} layers")
        return values

    def validate_value(self, key: str, expected: object) -> None:
        """Raise ValueError if `key` is set to anything but `expected`."""
        if self._get_value(key, expected) != expected:
            raise self.make_error(key, f"only {expected!r} is implemented")

    def validate_unread_keys(self) -> None:
        """Raise ValueError for a key that may change the computation, and that no getter has read."""
        for full_key, value in self._metadata.items():
            key = full_key.removeprefix(self._prefix)
            is_known = key in self._read_keys or key in INERT_KEYS or value in NEUTRAL_VALUES.get(key, ())
            if (key != full_key and not is_known) or full_key.startswith(HADAMARD_PREFIX):
                raise ValueError(f"its key {full_key!r} is {_format_value(value)}, which is not implemented")

    def make_error(self, key: str, requirement: str) -> ValueError:
        value = _format_value(self.find_value(key))
        return ValueError(f"its key {self._prefix}{key} is {value}, but {requirement}")

    def _get_value(self, key: str, default: object) -> Any:
        value = self.find_value(key)
        if value is None and default is None:
            raise ValueError(f"it lacks the key {self._prefix}{key}")
        return default if value is None else value


def _format_value(value: object) -> str:
    text = repr(value)
    return text if len(text) <= MAX_PRINTED_LENGTH else f"{text[:MAX_PRINTED_LENGTH]}..."
