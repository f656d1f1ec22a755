"""Granite MoE: Granite with a mixture of experts in every layer. The type granitemoeshared adds a shared expert."""

from collections.abc import Container

from specd.models.config import LayerConfig, ModelConfig
from specd.models.decoder import ModuleBuilder, build_model_config, make_decoder_builder
from specd.models.experts import get_expert_count, make_moe, make_stacked_experts
from specd.models.families import granite
from specd.models.hf_config import HFConfig

DEFAULTS = granite.DEFAULTS | {"num_experts_per_tok": 2}
# The router, and the gate-up and down tensors: as they are published, and as transformers 5 names them.
PUBLISHED_NAMES = ("router.layer", "input_linear.weight", "output_linear.weight")
CONVERTED_NAMES = ("router", "experts.gate_up_proj", "experts.down_proj")


def parse_config(hf_config: HFConfig, tensor_names: Container[str]) -> ModelConfig:
    decoder = make_decoder_builder({**DEFAULTS, **hf_config}, tensor_names)
    return granite.apply_multipliers(decoder, build_model_config(decoder, build_layer))


def build_layer(layer: ModuleBuilder) -> LayerConfig:
    names = CONVERTED_NAMES if layer.has_tensor("block_sparse_moe.router.weight") else PUBLISHED_NAMES
    router, gate_up, down = (f"block_sparse_moe.{name}" for name in names)
    expert_count = get_expert_count(layer, default=8)
    experts = make_stacked_experts(layer, gate_up, down, expert_count, layer.get_size("intermediate_size"))
    shared_expert = None
    if layer.hf_config["model_type"] == "granitemoeshared" and layer.hf_config.get("shared_intermediate_size"):
        size = layer.get_size("shared_intermediate_size")
        shared_expert = layer.make_fused_mlp("shared_mlp.input_linear", "shared_mlp.output_linear", size)
    return LayerConfig(granite.build_attention(layer), shared_expert, make_moe(layer, router, experts))
