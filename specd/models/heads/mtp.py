"""Multi-token prediction (MTP): a further attention layer that a Qwen3.5 or Qwen3-Next checkpoint stores as `mtp.*`."""

from collections.abc import Container
from dataclasses import replace

from specd.models.config import ModelConfig
from specd.models.decoder import FULL_ATTENTION, ModuleBuilder
from specd.models.families import qwen3_5, qwen3_5_moe, qwen3_next
from specd.models.heads import common
from specd.models.heads.config import AutoregressiveConfig, HeadConfig, ProjectionConfig
from specd.models.hf_config import HFConfig

MTP = "mtp"
FAMILIES = {  # by model_type: the config's defaults, and the function that builds a layer
    "qwen3_5_text": (qwen3_5.DEFAULTS, qwen3_5.build_layer),
    "qwen3_5_moe_text": (qwen3_5_moe.DEFAULTS, qwen3_5_moe.build_layer),
    "qwen3_next": (qwen3_next.DEFAULTS, qwen3_next.build_layer),
}
FUSION_PATTERN = r"mtp\.fc\.\w+|blk\.\d+\.nextn\.eh_proj\.weight"  # its stored names, in safetensors and in GGUF


def parse_config(text_config: HFConfig, target: ModelConfig, tensor_names: Container[str]) -> HeadConfig:
    """Return the head of the model `target`, whose config is `text_config`."""
    if text_config["model_type"] not in FAMILIES:
        raise ValueError(f"MTP layers are implemented for {', '.join(FAMILIES)}, not {text_config['model_type']!r}")
    if text_config.get("mtp_num_hidden_layers") not in (None, 0, 1):
        raise ValueError(f"mtp_num_hidden_layers is {text_config['mtp_num_hidden_layers']!r}, which is not implemented")
    defaults, build_layer = FAMILIES[text_config["model_type"]]
    config = {**defaults, **text_config, "num_hidden_layers": 1, "layer_types": [FULL_ATTENTION]}
    head = ModuleBuilder(config, tensor_names, norm_offset=1.0, prefix="mtp.")
    assert target.final_norm.weight
    target_norm = replace(target.final_norm, weight=common.borrow_view(target.final_norm.weight))
    return HeadConfig(
        kind=MTP,
        tapped_layers=(len(target.layers),),
        projection=ProjectionConfig(target.hidden_size, input_norms=(target_norm,)),
        decoder=common.build_decoder(head, target, (build_layer(replace(head, prefix="mtp.layers.0.")),)),
        autoregressive=AutoregressiveConfig(
            embedding_norm=head.make_norm("pre_fc_norm_embedding"),
            state_norm=head.make_norm("pre_fc_norm_hidden"),
            fusion=head.make_linear({"fc": head.hidden_size}, 2 * head.hidden_size),
            normalizes_output=True,
        ),
    )
