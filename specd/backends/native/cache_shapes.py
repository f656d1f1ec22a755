"""The shapes of a model's caches, which memory estimates also need. So this loads no NumPy."""

from dataclasses import dataclass

from specd.models.config import AttentionConfig, DeltaNetConfig, ModelConfig

WINDOW_ALIGNMENT_TOKENS = 128  # two pages, since a window starts and ends within one


@dataclass(frozen=True, slots=True)
class KVShape:
    """Layers for which this is equal share one pool of pages."""

    kv_head_count: int
    head_dim: int
    window_size: int | None

    def get_max_slot_tokens(self, max_uncommitted_tokens: int) -> int | None:
        """Return the most tokens whose pages a slot holds, or None if only the context limits that."""
        if self.window_size is None:
            return None
        return (1 - (self.window_size + max_uncommitted_tokens) // -WINDOW_ALIGNMENT_TOKENS) * WINDOW_ALIGNMENT_TOKENS


def group_kv_layers(model_config: ModelConfig) -> dict[KVShape, list[int]]:
    """Return the indices of the layers that have a KV cache of their own, by its shape."""
    groups: dict[KVShape, list[int]] = {}
    for layer_index, layer in enumerate(model_config.layers):
        mixer = layer.mixer
        if isinstance(mixer, AttentionConfig) and mixer.kv_source_layer is None:
            groups.setdefault(KVShape(mixer.kv_head_count, mixer.head_dim, mixer.window_size), []).append(layer_index)
    return groups


def find_delta_nets(model_config: ModelConfig) -> dict[int, DeltaNetConfig]:
    """Return the gated delta nets by layer index. They all have the same sizes."""
    mixers = [layer.mixer for layer in model_config.layers]
    return {layer_index: mixer for layer_index, mixer in enumerate(mixers) if isinstance(mixer, DeltaNetConfig)}
