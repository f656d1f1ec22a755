"""Builds a mixture of experts, from separate modules for each expert or from tensors that stack all experts."""

from dataclasses import replace

from specd.models.config import LinearConfig, MlpConfig, MoeConfig
from specd.models.decoder import ModuleBuilder
from specd.models.tensor_view import EXPERT_PLACEHOLDER, TensorView

EXPERT_COUNT_KEYS = ("num_experts", "num_local_experts")  # transformers accepts either
MAX_EXPERT_COUNT = 4096


def get_expert_count(layer: ModuleBuilder, default: int | None = None) -> int:
    counts = {key: layer.hf_config[key] for key in EXPERT_COUNT_KEYS if layer.hf_config.get(key) is not None}
    for key, count in counts.items():
        if not isinstance(count, int) or not 1 <= count <= MAX_EXPERT_COUNT:
            raise ValueError(f"{key} must be an integer from 1 to {MAX_EXPERT_COUNT:,}, got {count!r}")
    if len(set(counts.values())) > 1:
        raise ValueError(" and ".join(f"{key} is {count}" for key, count in counts.items()) + ", which disagree")
    return layer.get_size(*EXPERT_COUNT_KEYS, default=default)


def make_moe(
    layer: ModuleBuilder, router_module: str, experts: MlpConfig, top_k_key: str = "num_experts_per_tok"
) -> MoeConfig:
    expert_count = experts.down_proj.expert_count
    assert expert_count
    experts_per_token = layer.get_size(top_k_key)
    if experts_per_token > expert_count:
        count_key = next((key for key in EXPERT_COUNT_KEYS if layer.hf_config.get(key)), "the number of experts")
        raise ValueError(f"{top_k_key} is {experts_per_token}, but {count_key} is only {expert_count}")
    router = layer.make_linear({router_module: expert_count}, layer.hidden_size)
    return MoeConfig(experts.input_norm, router, experts, experts_per_token)


def make_stacked_view(layer: ModuleBuilder, name: str, expert_count: int, *shape: int) -> TensorView:
    """Return an expert's part, of `shape`, of the tensor `name`."""
    return replace(layer.make_view(name, expert_count, *shape), indices=(0,))


def make_stacked_experts(
    layer: ModuleBuilder, gate_up_name: str, down_name: str, expert_count: int, size: int
) -> MlpConfig:
    gate_up = make_stacked_view(layer, gate_up_name, expert_count, 2 * size, layer.hidden_size)
    down = make_stacked_view(layer, down_name, expert_count, layer.hidden_size, size)
    return replace(
        layer.make_mlp(size=size),
        gate_up_proj=LinearConfig(gate_up.split_rows(size, size), expert_count=expert_count),
        down_proj=LinearConfig((down,), expert_count=expert_count),
    )


def make_experts(
    layer: ModuleBuilder,
    module: str,
    expert_count: int,
    size: int,
    projections: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj"),
) -> MlpConfig:
    """Return the experts in `module`, which are stacked or else each have `projections`."""
    gate_up_name = f"{module}.gate_up_proj"
    down_name = f"{module}.down_proj"
    if layer.has_tensor(gate_up_name) or layer.has_tensor(down_name):
        return make_stacked_experts(layer, gate_up_name, down_name, expert_count, size)
    gate, up, down = (f"{module}.{EXPERT_PLACEHOLDER}.{projection}" for projection in projections)
    return replace(
        layer.make_mlp(size=size),
        gate_up_proj=replace(layer.make_linear({gate: size, up: size}, layer.hidden_size), expert_count=expert_count),
        down_proj=replace(layer.make_linear({down: layer.hidden_size}, size), expert_count=expert_count),
    )
