"""The cpu backend computes the same logits from a quantized checkpoint as transformers from its dequantized weights."""

import re
from functools import partial

import numpy as np
import pytest
import torch

from tests.backends.cpu.test_families import TOKEN_IDS, compute_token_errors, make_case
from tests.checkpoint.quantized.writers import make_awq, make_gpt_oss_experts, make_gptq
from tests.support.models import compute_logits, compute_reference_logits, edit_json, edit_tensors

MAX_MEDIAN_ERROR = 0.05  # the logits have a standard deviation of about 1
make_reordered_gptq = partial(make_gptq, is_symmetric=False, is_reordered=True)


@pytest.mark.parametrize(
    ("case_name", "name_pattern", "make_module", "weight_format"),
    [
        ("mixtral", r"(w\d|[qk]_proj)\.weight$", make_reordered_gptq, "original"),
        ("qwen3_5_moe", r"language_model.*(qkv|out_proj|up_proj)\.weight$", make_awq, "bf16"),
        ("gpt_oss", r"experts\.\w+_proj$", make_gpt_oss_experts, "bf16"),
    ],
)
def test_logits_match_dequantized_model(tmp_path, backend_factory, case_name, name_pattern, make_module, weight_format):
    sizes = {"shared_expert_intermediate_size": 32} if case_name == "qwen3_5_moe" else {"intermediate_size": 64}
    directory = make_case(tmp_path, case_name, hidden_size=96, **sizes)
    modules = {}

    def store_dequantized(tensors):
        for name in filter(re.compile(name_pattern).search, list(tensors)):
            modules[name] = make_module(tuple(tensors[name].shape))
            tensors[name] = torch.from_numpy(modules[name].weights).half().contiguous()

    def store_quantized(tensors):
        for name, module in modules.items():
            del tensors[name]
            prefix = name.removesuffix("weight") if name.endswith(".weight") else f"{name}_"
            tensors |= {prefix + key: tensor.contiguous() for key, tensor in module.parameters.items()}

    edit_tensors(directory, store_dequantized)
    expected = compute_reference_logits(directory, TOKEN_IDS)
    edit_tensors(directory, store_quantized)
    edit_json(directory / "config.json", quantization_config=next(iter(modules.values())).config)

    logits = compute_logits(backend_factory(directory, weights=weight_format), TOKEN_IDS)

    assert np.median(compute_token_errors(logits, expected)) < MAX_MEDIAN_ERROR
