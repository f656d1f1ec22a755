"""Keyword arguments of `make_model` for each model family, chosen so that every feature affects the logits."""

import json

from tests.support.models import edit_json

SLIDING, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"
# Large enough that a norm with another epsilon changes the logits.
COMMON = {"pad_token_id": None, "rms_norm_eps": 1e-3}
SCALED_EMBEDDING_EPSILON = 0.02  # the same, for the families that scale their embeddings up
UNIT_GAIN = (0.0, 0.15)  # about hidden_size ** -0.5
ZERO_CENTERED_NORMS = {"norm.weight": (0.0, 0.3)}
EXPERT_DISTRIBUTIONS = {"experts.gate_up_proj": UNIT_GAIN, "experts.down_proj": UNIT_GAIN}
VISION_CONFIG = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


def make_rope_parameters(rope_type="default", rope_theta=500.0, **parameters):
    return {"rope_type": rope_type, "rope_theta": rope_theta} | parameters


def wrap_in_multimodal(text_options, model_type, **outer_config):
    """Return the options of a multimodal checkpoint whose text model has `text_options`."""
    is_tied = text_options.get("tie_word_embeddings", False)
    return text_options | {"outer_config": {"model_type": model_type, "tie_word_embeddings": is_tied} | outer_config}


SMOLLM3 = COMMON | {
    "family": "smollm3",
    "num_hidden_layers": 3,
    "no_rope_layers": [1, 0, 1],
    "use_sliding_window": True,
    "sliding_window": 21,
    "tie_word_embeddings": True,
}

GRANITE_MULTIPLIERS = COMMON | {
    "rms_norm_eps": SCALED_EMBEDDING_EPSILON,
    "embedding_multiplier": 5.0,
    "attention_multiplier": 0.2,
    "residual_multiplier": 0.6,
    "logits_scaling": 1.5,
}
GRANITE = GRANITE_MULTIPLIERS | {"family": "granite", "attention_bias": True, "mlp_bias": True}
GRANITE_MOE = GRANITE_MULTIPLIERS | {
    "family": "granitemoe",
    "intermediate_size": 40,
    "num_local_experts": 7,
    "num_experts_per_tok": 3,
    "tie_word_embeddings": True,
    "distributions": EXPERT_DISTRIBUTIONS,
}

PHI3 = COMMON | {
    "family": "phi3",
    "head_dim": ...,
    "num_attention_heads": 3,
    "num_key_value_heads": 1,
    "sliding_window": 45,
    "original_max_position_embeddings": 64,
    "rope_parameters": make_rope_parameters(
        "longrope",
        partial_rotary_factor=0.75,
        short_factor=[1.0 + 0.1 * index for index in range(9)],
        long_factor=[1.5 + index for index in range(9)],
    ),
}

GEMMA = COMMON | {
    "rms_norm_eps": SCALED_EMBEDDING_EPSILON,
    "pad_token_id": 0,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 20,
    "sliding_window": 21,
    "final_logit_softcapping": 3.0,
    "tie_word_embeddings": True,
}
GEMMA3 = GEMMA | {
    "family": "gemma3_text",
    "num_hidden_layers": 3,
    "layer_types": [SLIDING, FULL, SLIDING],
    "query_pre_attn_scalar": 12,
    "rope_parameters": {
        SLIDING: make_rope_parameters(rope_theta=100.0),
        FULL: make_rope_parameters("linear", 2000.0, factor=4.0),
    },
    "distributions": ZERO_CENTERED_NORMS,
}
# Gemma 4 does not scale attention scores, so its query norm has to.
GEMMA4_DISTRIBUTIONS = {"q_norm.weight": (0.3, 0.1), "layer_scalar": (0.8, 0.15)}
GEMMA4_BASE = GEMMA | {
    "layer_types": [SLIDING, FULL],
    "global_head_dim": 40,
    "rope_parameters": {
        SLIDING: make_rope_parameters(rope_theta=100.0),
        FULL: make_rope_parameters("proportional", 2000.0, partial_rotary_factor=0.25),
    },
    "distributions": GEMMA4_DISTRIBUTIONS,
}
GEMMA4 = GEMMA4_BASE | {
    "family": "gemma4_text",
    "num_hidden_layers": 5,
    "layer_types": [SLIDING, FULL, SLIDING, SLIDING, FULL],
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "vocab_size_per_layer_input": 301,
    "hidden_size_per_layer_input": 12,
}
GEMMA4_K_EQUALS_V = GEMMA4_BASE | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
GEMMA4_MOE = GEMMA4_K_EQUALS_V | {
    "family": "gemma4_text",
    "hidden_size_per_layer_input": 0,
    "enable_moe_block": True,
    "num_experts": 7,
    "top_k_experts": 3,
    "moe_intermediate_size": 40,
    "distributions": GEMMA4_DISTRIBUTIONS
    | EXPERT_DISTRIBUTIONS
    | {"router.scale": (8.0, 2.0), "router.per_expert_scale": (1.0, 0.3)},
}

MISTRAL = COMMON | {"family": "mistral", "sliding_window": None}
MINISTRAL = COMMON | {"family": "ministral", "head_dim": 20, "sliding_window": 21, "layer_types": [FULL, SLIDING]}
MINISTRAL3 = COMMON | {
    "family": "ministral3",
    "head_dim": 20,
    "rope_parameters": make_rope_parameters(
        "yarn",
        factor=16.0,
        original_max_position_embeddings=32,
        mscale=1.0,
        mscale_all_dim=1.0,
        llama_4_scaling_beta=0.3,
    ),
}
MIXTRAL = COMMON | {
    "family": "mixtral",
    "intermediate_size": 40,
    "num_local_experts": 5,
    "num_experts_per_tok": 2,
    "sliding_window": 45,
    "distributions": EXPERT_DISTRIBUTIONS,
}

GPT_OSS = COMMON | {
    "family": "gpt_oss",
    "head_dim": 20,
    "intermediate_size": 40,
    "num_local_experts": 7,
    "num_experts_per_tok": 3,
    "sliding_window": 21,
    "swiglu_limit": 1.5,
    "swiglu_alpha": 1.3,
    "rope_parameters": make_rope_parameters("yarn", factor=8.0, original_max_position_embeddings=64, truncate=False),
    "distributions": EXPERT_DISTRIBUTIONS | {"sinks": (2.0, 1.5), "proj_bias": (0.0, 0.3)},
}

QWEN_EXPERTS = {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 40}
QWEN3_MOE = COMMON | QWEN_EXPERTS | {"family": "qwen3_moe", "head_dim": 20, "distributions": EXPERT_DISTRIBUTIONS}
# The decay per token, exp(-exp(A_log) * softplus(a + dt_bias)), is near 1, so the state depends on distant tokens.
HYBRID_DISTRIBUTIONS = ZERO_CENTERED_NORMS | {
    "linear_attn.norm.weight": (1.0, 0.3),
    "conv1d.weight": (0.0, 0.5),
    "A_log": (-1.5, 1.0),
    "dt_bias": (-1.0, 1.0),
}
HYBRID = COMMON | {
    "num_hidden_layers": 3,
    "layer_types": [LINEAR, FULL, LINEAR],
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 24,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 64,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "rope_parameters": make_rope_parameters(partial_rotary_factor=0.5),
    "distributions": HYBRID_DISTRIBUTIONS,
}
HYBRID_EXPERTS = QWEN_EXPERTS | {
    "shared_expert_intermediate_size": 52,
    "distributions": HYBRID_DISTRIBUTIONS | EXPERT_DISTRIBUTIONS,
}
QWEN3_5 = HYBRID | {
    "family": "qwen3_5_text",
    "rope_parameters": make_rope_parameters(partial_rotary_factor=0.5, mrope_section=[2, 2, 2], mrope_interleaved=True),
}
QWEN3_5_MOE = QWEN3_5 | HYBRID_EXPERTS | {"family": "qwen3_5_moe_text", "intermediate_size": ...}
QWEN3_NEXT = (
    HYBRID
    | HYBRID_EXPERTS
    | {"family": "qwen3_next", "mlp_only_layers": [1], "linear_key_head_dim": 64, "linear_value_head_dim": 32}
)
QWEN_VISION_CONFIG = {
    "depth": 1,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_heads": 2,
    "patch_size": 2,
    "out_hidden_size": 72,
    "num_position_embeddings": 4,
}
PATCH_VISION_CONFIG = VISION_CONFIG | {"image_size": 8, "patch_size": 2}

FAMILY_OPTIONS = {
    "smollm3": SMOLLM3,
    "granite": GRANITE,
    "granitemoe": GRANITE_MOE,
    "granitemoeshared": GRANITE_MOE | {"family": "granitemoeshared", "shared_intermediate_size": 52},
    "phi3": PHI3,
    "gemma3_text": GEMMA3,
    "gemma3": wrap_in_multimodal(GEMMA3, "gemma3", vision_config=PATCH_VISION_CONFIG, mm_tokens_per_image=4),
    "gemma4_text": GEMMA4,
    "gemma4_text, experts": GEMMA4_MOE,
    "gemma4": wrap_in_multimodal(
        GEMMA4,
        "gemma4",
        vision_config=VISION_CONFIG | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 4},
    ),
    "gemma4_unified": wrap_in_multimodal(
        GEMMA4_K_EQUALS_V | {"family": "gemma4_unified_text"},
        "gemma4_unified",
        vision_config={"patch_size": 2, "mm_embed_dim": 16, "mm_posemb_size": 4, "output_proj_dims": 16},
        audio_config={"audio_embed_dim": 16},
    ),
    "ministral": MINISTRAL,
    "ministral3": MINISTRAL3,
    "mistral3, mistral": wrap_in_multimodal(MISTRAL, "mistral3", vision_config=PATCH_VISION_CONFIG),
    "mistral3, ministral3": wrap_in_multimodal(
        MINISTRAL3 | {"tie_word_embeddings": True}, "mistral3", vision_config=PATCH_VISION_CONFIG
    ),
    "mixtral": MIXTRAL,
    "qwen3_moe": QWEN3_MOE | {"norm_topk_prob": True, "num_hidden_layers": 3, "mlp_only_layers": [1]},
    "qwen3_moe, unnormalized": QWEN3_MOE
    | {"norm_topk_prob": False, "moe_intermediate_size": 43, "decoder_sparse_step": 2},
    "gpt_oss": GPT_OSS,
    "qwen3_5_text": QWEN3_5,
    "qwen3_5": wrap_in_multimodal(QWEN3_5 | {"tie_word_embeddings": True}, "qwen3_5", vision_config=QWEN_VISION_CONFIG),
    "qwen3_5_moe": wrap_in_multimodal(QWEN3_5_MOE, "qwen3_5_moe", vision_config=QWEN_VISION_CONFIG),
    "qwen3_next": QWEN3_NEXT,
}
# Cases that together have every layer type.
LAYER_TYPE_CASES = ("gpt_oss", "gemma4_text", "gemma4_text, experts", "qwen3_5_moe")


def edit_text_config(directory, *removed_keys, **changes):
    """Edit the `text_config` of a multimodal checkpoint, or else the top level of config.json."""
    config_path = directory / "config.json"
    text_config = json.loads(config_path.read_text()).get("text_config")
    if text_config is None:
        edit_json(config_path, *removed_keys, **changes)
        return
    text_config = {key: value for key, value in (text_config | changes).items() if key not in removed_keys}
    edit_json(config_path, text_config=text_config)
