"""Recognizing, parsing and rejecting draft heads, from configs like the published ones."""

import json

import pytest
import torch
from safetensors.torch import save_file

from specd.backends.cpu.memory_estimate import estimate_head_memory
from specd.checkpoint.files import Checkpoint
from specd.checkpoint.resolver import resolve_checkpoint
from specd.errors import ModelError
from specd.models.heads.registry import has_mtp_layers, is_draft_head, read_head_config

LAYER = {
    "model_type": "qwen3",
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 151936,
}
TARGET = LAYER | {"num_hidden_layers": 36, "max_position_embeddings": 40960}
HYBRID_TARGET = TARGET | {"model_type": "qwen3_5_text", "mtp_num_hidden_layers": 1}
EAGLE3 = LAYER | {"architectures": ["LlamaForCausalLMEagle3"], "num_hidden_layers": 1, "draft_vocab_size": 32000}
DFLASH = LAYER | {
    "architectures": ["DFlashDraftModel"],
    "num_hidden_layers": 5,
    "num_target_layers": 36,
    "dflash_config": {"mask_token_id": 151669},
}
SPECULATORS = {
    "speculators_model_type": "dspark",
    "transformer_layer_config": LAYER | {"num_hidden_layers": 3},
    "aux_hidden_state_layer_ids": [2, 18, 36],
    "mask_token_id": 151669,
}


@pytest.fixture
def write_checkpoint(tmp_path):
    def write_checkpoint(name, config, *tensor_names):
        directory = tmp_path / name
        directory.mkdir()
        (directory / "config.json").write_text(json.dumps(config))
        save_file({tensor_name: torch.ones(1) for tensor_name in tensor_names}, directory / "model.safetensors")
        return Checkpoint(name, directory)

    return write_checkpoint


@pytest.mark.parametrize(
    ("config", "kind", "tapped_layers"),
    [
        (EAGLE3, "eagle3", (2, 18, 33)),
        (EAGLE3 | {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [1, 11, 21]}}, "eagle3", (2, 12, 22)),
        (EAGLE3 | {"eagle_aux_hidden_state_layer_ids": [1, 11, 21]}, "eagle3", (1, 11, 21)),
        (DFLASH, "dflash", (2, 10, 18, 26, 34)),
        (DFLASH | {"num_hidden_layers": 1}, "dflash", (19,)),
        (DFLASH | {"architectures": ["Qwen3DSparkModel"], "target_layer_ids": [-1, 35]}, "dspark", (0, 36)),
        (SPECULATORS, "dspark", (2, 18, 36)),
    ],
)
def test_kind_and_taps_follow_from_the_configs(write_checkpoint, config, kind, tapped_layers):
    head, target = write_checkpoint("head", config), write_checkpoint("target", TARGET)
    assert is_draft_head(head) and not is_draft_head(target)
    head_config = read_head_config(head, target)
    assert (head_config.kind, head_config.tapped_layers) == (kind, tapped_layers)


@pytest.mark.parametrize(
    ("config", "draft_token_count"),
    [(DFLASH, 15), (SPECULATORS, 8), (SPECULATORS | {"sample_from_anchor": False, "block_size": 5}, 4)],
)
def test_block_has_a_draft_token_for_each_predicting_row(write_checkpoint, config, draft_token_count):
    head_config = read_head_config(write_checkpoint("head", config), write_checkpoint("target", TARGET))
    assert head_config.block.draft_token_count == draft_token_count


@pytest.mark.parametrize(
    ("config", "expected_error"),
    [
        (EAGLE3 | {"hidden_size": 2560}, "hidden size of 2,560, and the target's is 4,096"),
        (EAGLE3 | {"target_hidden_size": 8192}, "hidden size of 8,192, and the target's is 4,096"),
        (EAGLE3 | {"vocab_size": 128256}, "vocabulary size of 128,256, and the target's is 151,936"),
        (DFLASH | {"num_target_layers": 28}, "layer count of 28, and the target's is 36"),
        (SPECULATORS | {"aux_hidden_state_layer_ids": [2, 40]}, "layer count of at least 40, and the target's is 36"),
        (SPECULATORS | {"aux_hidden_state_layer_ids": [2, "3"]}, "aux_hidden_state_layer_ids in config.json must be"),
        (EAGLE3 | {"draft_vocab_size": 200000}, "draft_vocab_size is 200,000, but vocab_size is only 151,936"),
        (EAGLE3 | {"num_hidden_layers": 2}, "num_hidden_layers is 2, which is not implemented"),
        (EAGLE3 | {"eagle_config": {"use_aux_hidden_state": False}}, "use_aux_hidden_state is False"),
        (EAGLE3 | {"fc_norm": True, "norm_before_fc": True}, "norm_before_fc and fc_norm are both true"),
        (EAGLE3 | {"rope_scaling": {"type": "mrope"}}, "rope type is 'mrope'"),
        (EAGLE3 | {"quantization_config": {"quant_method": "hqq"}}, "hqq"),
        (DFLASH | {"conv_kernel_size": 2}, "conv_kernel_size is 2, which is not implemented"),
        (DFLASH | {"projector_type": "domino"}, "projector_type is 'domino'"),
        (DFLASH | {"hidden_size": 2048, "target_hidden_size": 4096}, "adapters between them are not implemented"),
        (DFLASH | {"dflash_config": {}}, "lacks 'mask_token_id'"),
        (DFLASH | {"dflash_config": {"mask_token_id": 151936}}, "mask_token_id must be a token id below 151,936"),
        (DFLASH | {"block_size": 1000}, "block_size must be from 2 to 64, got 1,000"),
        (SPECULATORS | {"markov_head_type": "rnn"}, "markov_head_type is 'rnn'"),
    ],
)
def test_unsuitable_head_is_rejected_from_the_configs(write_checkpoint, config, expected_error):
    with pytest.raises(ModelError, match=expected_error):
        read_head_config(write_checkpoint("head", config), write_checkpoint("target", TARGET))


@pytest.mark.parametrize(
    ("config", "expected_error"),
    [
        (DFLASH | {"architectures": ["DFlash2DraftModel"]}, "a head of the class 'DFlash2DraftModel'"),
        (DFLASH | {"model_type": "specforge_draft"}, "specforge export --converter sglang"),
        (SPECULATORS | {"speculators_model_type": "peagle"}, "speculators_model_type 'peagle'"),
        (LAYER | {"architectures": ["LlamaForCausalLM"], "num_hidden_layers": 1}, "an EAGLE-1 or EAGLE-2 head"),
    ],
)
def test_unsupported_kind_of_head_is_rejected_by_name(write_checkpoint, config, expected_error):
    with pytest.raises(ModelError, match=expected_error):
        resolve_checkpoint(str(write_checkpoint("head", config).path), "draft")


def test_head_resolves_only_as_a_draft(write_checkpoint):
    path = write_checkpoint("head", DFLASH).path
    assert resolve_checkpoint(str(path), "draft").checkpoint.path == path
    with pytest.raises(ModelError, match="is a DFlash head, not a complete model"):
        resolve_checkpoint(str(path), "target")


@pytest.mark.parametrize("is_sharded", [False, True])
@pytest.mark.parametrize(
    ("config", "tensor_name", "expected"),
    [
        (HYBRID_TARGET, "mtp.fc.weight", True),
        ({"model_type": "qwen3_5", "text_config": HYBRID_TARGET}, "mtp.fc.weight", True),
        (HYBRID_TARGET, "lm_head.weight", False),
        (TARGET, "mtp.fc.weight", False),
    ],
)
def test_mtp_layers_are_recognized_by_their_tensors(write_checkpoint, config, tensor_name, expected, is_sharded):
    checkpoint = write_checkpoint("target", config, tensor_name)
    if is_sharded:
        (checkpoint.path / "model.safetensors").unlink()
        index = {"weight_map": {tensor_name: "not-downloaded.safetensors"}}
        (checkpoint.path / "model.safetensors.index.json").write_text(json.dumps(index))
    assert has_mtp_layers(checkpoint) == expected


def test_several_mtp_layers_are_rejected(write_checkpoint):
    target = write_checkpoint("target", HYBRID_TARGET | {"mtp_num_hidden_layers": 3})
    with pytest.raises(ModelError, match="mtp_num_hidden_layers is 3"):
        read_head_config(target, target)


@pytest.mark.parametrize(("weights", "bytes_per_weight"), [("original", 2), ("int8", 66 / 64), ("int4", 34 / 64)])
def test_memory_estimate_covers_the_heads_matrices(write_checkpoint, weights, bytes_per_weight):
    estimate = estimate_head_memory(write_checkpoint("head", EAGLE3), write_checkpoint("target", TARGET), weights)
    weight_count = 4096 * (3 * 4096 + 2 * (4096 + 2 * 1024) + 4096 + 3 * 12288 + 32000)
    assert estimate.weight_bytes == weight_count * bytes_per_weight
    assert estimate.max_context == TARGET["max_position_embeddings"]
