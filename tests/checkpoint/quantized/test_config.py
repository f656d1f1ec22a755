"""Which backends accept a `quantization_config`, and how its unsupported settings are rejected."""

import json

import pytest

from specd.backends.neuron.support import estimate_neuronx_memory, estimate_nxd_memory
from specd.backends.torch.support import estimate_torch_memory
from specd.checkpoint.files import Checkpoint
from specd.checkpoint.quantized.config import get_stored_bits, has_fp8_weights
from specd.errors import ModelError
from specd.models.registry import read_model_config
from tests.checkpoint.quantized.writers import make_compressed_config
from tests.models.test_registry import MINIMAL_CONFIG

AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "GEMM"}
GPTQ = {"quant_method": "gptq", "bits": 3, "group_size": -1, "sym": True}
COMPRESSED = make_compressed_config("int-quantized", strategy="channel")


def make_checkpoint(directory, quantization_config):
    (directory / "config.json").write_text(json.dumps(MINIMAL_CONFIG | {"quantization_config": quantization_config}))
    return Checkpoint("model", directory)


@pytest.mark.parametrize(
    ("quantization_config", "expected_bits", "expected_fp8"),
    [
        ({"quant_method": "gguf"}, None, False),
        (AWQ, 4, False),
        (GPTQ, 3, False),
        (GPTQ | {"dynamic": {"+:.*down_proj": {"bits": 8}, "-:lm_head": {}}}, 8, False),
        (COMPRESSED, 8, False),
        (make_compressed_config("naive-quantized", type="float") | {"sparsity_config": {"format": "dense"}}, 8, True),
        ({"quant_method": "fp8", "weight_block_size": [128, 128]}, 8, True),
        ({"quant_method": "mxfp4"}, 4, False),
    ],
)
def test_only_cpu_backend_accepts_quantized_checkpoint(tmp_path, quantization_config, expected_bits, expected_fp8):
    checkpoint = make_checkpoint(tmp_path, quantization_config)

    read_model_config(checkpoint, "cpu")
    assert get_stored_bits(checkpoint.config) == expected_bits
    assert has_fp8_weights(checkpoint.config) == expected_fp8
    for estimate_memory in (estimate_torch_memory, estimate_neuronx_memory, estimate_nxd_memory):
        with pytest.raises(ModelError, match=r"which only the cpu and cuda backends can run\. Use --backend cpu"):
            estimate_memory(checkpoint, "original", 1000)


@pytest.mark.parametrize(
    ("quantization_config", "expected_message"),
    [
        ({"quant_method": "bitsandbytes"}, "already quantized (bitsandbytes), and the supported methods are awq"),
        ("awq", "quantization_config in config.json must be an object"),
        (AWQ | {"version": "gemv"}, "version in quantization_config is 'gemv', and only 'gemm' is supported"),
        (AWQ | {"backend": "llm-awq"}, "'llm-awq'"),
        (AWQ | {"group_size": 0}, "group_size in quantization_config is invalid"),
        (GPTQ | {"bits": 5}, "bits in quantization_config is 5"),
        (GPTQ | {"checkpoint_format": "marlin"}, "checkpoint_format in quantization_config is 'marlin'"),
        (GPTQ | {"meta": {"quantizer": ["gptqmodel:5.8.0"]}}, "gptqmodel:5.8.0 wrote it"),
        (GPTQ | {"rotation": "hadamard"}, "has rotation, which is not implemented"),
        (GPTQ | {"dynamic": {"+:(": {"bits": 8}}}, "invalid pattern '('"),
        ({"quant_method": "fp8", "weight_block_size": [128]}, "weight_block_size in quantization_config is invalid"),
        ({"quant_method": "fp8", "weight_scale_semantics": "inverse"}, "has weight_scale_semantics"),
        (COMPRESSED | {"format": "marlin-24"}, "format in quantization_config is 'marlin-24'"),
        (COMPRESSED | {"sparsity_config": {"format": "sparse-bitmask"}}, "'sparse-bitmask'"),
        (COMPRESSED | {"transform_config": {"config_groups": {"R1": {}}}}, "has transform_config"),
        (make_compressed_config("naive-quantized", type="codebook"), "type in quantization_config is 'codebook'"),
        (make_compressed_config("naive-quantized", type="float", num_bits=6), "num_bits in quantization_config is 6"),
    ],
)
def test_unsupported_quantization_is_rejected_with_its_cause(tmp_path, quantization_config, expected_message):
    with pytest.raises(ModelError) as raised:
        read_model_config(make_checkpoint(tmp_path, quantization_config), "cpu")
    assert expected_message in str(raised.value)
    assert "\n" not in str(raised.value)
