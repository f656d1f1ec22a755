"""Qwen3.5 MoE: Qwen3.5's mixers, and a mixture of experts beside a gated shared expert."""

from collections.abc import Container
from dataclasses import replace

from specd.models.config import LayerConfig, LinearConfig, MlpConfig, ModelConfig, MoeConfig
from specd.models.decoder import ModuleBuilder, build_model_config, make_decoder_builder
from specd.models.families import qwen3_5, qwen3_moe
from specd.models.hf_config import HFConfig

DEFAULTS = qwen3_5.DEFAULTS | {
    "num_key_value_heads": 2,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
    "num_experts_per_tok": 8,
}


def parse_config(hf_config: HFConfig, tensor_names: Container[str]) -> ModelConfig:
    decoder = make_decoder_builder({**DEFAULTS, **hf_config}, tensor_names, norm_offset=1.0)
    return build_model_config(decoder, build_layer)


def build_layer(layer: ModuleBuilder) -> LayerConfig:
    return LayerConfig(qwen3_5.build_mixer(layer), *build_feed_forward(layer, default_expert_count=256))


def build_feed_forward(layer: ModuleBuilder, default_expert_count: int) -> tuple[MlpConfig, MoeConfig]:
    """Return the shared expert, and the mixture of the others."""
    moe = qwen3_moe.build_moe(layer, default_expert_count)
    shared_gate = layer.make_view("mlp.shared_expert_gate.weight", 1, layer.hidden_size)
    shared_expert = layer.make_mlp("mlp.shared_expert", layer.get_size("shared_expert_intermediate_size"))
    return shared_expert, replace(moe, router=LinearConfig((*moe.router.weights, shared_gate)))
