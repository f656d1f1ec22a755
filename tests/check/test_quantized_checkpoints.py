"""`specd check` of a checkpoint that is already quantized, whose reference has its dequantized tensors."""

import numpy as np
import pytest
import torch

from specd.backends.cpu.weights import PackedWeights
from specd.check.comparison import Tolerance
from specd.check.matrices import measure_matrix_errors
from specd.check.reference import load_model
from tests.checkpoint.quantized.writers import make_awq
from tests.support.families import GRANITE_MOE
from tests.support.gguf_files import write_gguf
from tests.support.models import (
    MAX_CONTEXT,
    compute_reference_logits,
    edit_json,
    edit_tensors,
    make_model,
    make_random_tokens,
    make_spec,
)


def test_reference_of_a_gguf_file_has_the_logits_of_its_source(tmp_path):
    directory = make_model(tmp_path / "model", **GRANITE_MOE)
    model = load_model(str(write_gguf(directory, tmp_path / "model.gguf")), MAX_CONTEXT)
    token_ids = make_random_tokens(20)
    logits = model(torch.tensor([token_ids])).logits[0].detach()
    np.testing.assert_allclose(logits, compute_reference_logits(directory, token_ids), atol=1e-4)


def test_reference_dequantizes_safetensors_and_rejects_a_missing_tensor(model_copy):
    module_name = "model.layers.0.self_attn.o_proj"
    module = make_awq((72, 72), group_size=-1)

    def quantize_module(tensors):
        del tensors[f"{module_name}.weight"]
        tensors.update({f"{module_name}.{name}": tensor.contiguous() for name, tensor in module.parameters.items()})

    edit_tensors(model_copy, quantize_module)
    edit_json(model_copy / "config.json", quantization_config=module.config)
    weights = load_model(str(model_copy), MAX_CONTEXT).get_submodule(module_name).weight.detach()
    np.testing.assert_allclose(weights, module.weights, rtol=1e-6)

    edit_tensors(model_copy, lambda tensors: tensors.pop("model.norm.weight"))
    with pytest.raises(SystemExit, match=r"lacks the tensor model\.norm\.weight"):
        load_model(str(model_copy), MAX_CONTEXT)


def test_swapped_stored_blocks_are_found(tmp_path, write_tiny_gguf, monkeypatch):
    spec = make_spec(write_tiny_gguf(tmp_path / "model.gguf"))
    get_bytes = PackedWeights.get_bytes
    monkeypatch.setattr(
        PackedWeights, "get_bytes", lambda self, name: get_bytes(self, "0.output" if name == "1.output" else name)
    )
    results = list(measure_matrix_errors(spec))
    assert len(results) == 9
    assert [result.name for result in results if result.relative_error > result.max_relative_error] == ["1.output"]


@pytest.mark.parametrize(("weight_format", "expected_format"), [("original", "int8"), ("int4", "int4")])
def test_stored_blocks_have_at_least_the_tolerance_of_int8(weight_format, expected_format):
    tolerance = Tolerance.create_for_model(weight_format, has_experts=False, has_stored_blocks=True)
    assert tolerance == Tolerance.create_for_model(expected_format, has_experts=False)
