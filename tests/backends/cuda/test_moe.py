"""The mixture of experts, on one layer."""

import pytest
import torch

from specd.backends.cuda.capacity import get_bucket
from specd.backends.cuda.checks import moe as moe_check
from specd.backends.cuda.checks.comparison import KernelCheckError, make_random_tensor, make_rows
from specd.backends.cuda.layers.moe import MoeBlock
from specd.backends.cuda.residual import ResidualStream
from specd.backends.cuda.weights.loader import WeightLoader
from specd.checkpoint.files import Checkpoint
from specd.checkpoint.readers import open_tensors
from specd.models.registry import read_model_config
from tests.support.cuda import CUDA_MARKS
from tests.support.families import FAMILY_OPTIONS
from tests.support.models import make_model

pytestmark = CUDA_MARKS


def load_block(directory):
    checkpoint = Checkpoint("model", directory)
    tensors = open_tensors(checkpoint)
    layer = next(layer for layer in read_model_config(checkpoint, "cuda", tensors).layers if layer.moe)
    return MoeBlock(layer.moe, layer.mlp, WeightLoader(tensors, "original"))


def run_block(block, values):
    rows = make_rows(get_bucket(len(values)), len(values))
    padded_values = torch.nn.functional.pad(values, (0, 0, 0, rows.capacity - len(values)))
    return block.run(ResidualStream(rows, padded_values, block.router.activation_dtype))[0, : len(values)]


@pytest.mark.parametrize("family", ["qwen3_moe, unnormalized", "gemma4_text, experts", "qwen3_5_moe"])
def test_kernels_agree_with_torch(get_family_model, family):
    moe_check.validate_mixture(load_block(get_family_model(family)))


def test_kernels_agree_with_torch_for_many_experts(tmp_path, monkeypatch):
    sizes = {"num_local_experts": 70, "num_experts_per_tok": 10, "num_hidden_layers": 1}
    monkeypatch.setattr(moe_check, "ROW_COUNTS", (16, 120))
    moe_check.validate_mixture(load_block(make_model(tmp_path, **FAMILY_OPTIONS["mixtral"] | sizes)))


def test_check_detects_a_tile_with_another_expert(get_family_model, monkeypatch):
    route_rows = moe_check.route_rows

    def route_rows_wrongly(*arguments):
        routing = route_rows(*arguments)
        routing.groups.tiles[0, 0] += 1
        return routing

    monkeypatch.setattr(moe_check, "route_rows", route_rows_wrongly)
    with pytest.raises(KernelCheckError, match="mixtures of experts"):
        moe_check.validate_mixture(load_block(get_family_model("qwen3_5_moe")))


@pytest.mark.parametrize("family", ["gpt_oss", "gemma4_text, experts", "qwen3_5_moe"])
def test_output_is_independent_of_the_other_rows_even_if_they_are_not_finite(get_family_model, family):
    block = load_block(get_family_model(family))
    values = make_random_tensor(40, 72)
    values[30] = torch.nan
    outputs = run_block(block, values)
    assert outputs.isfinite().all(dim=1).tolist() == [row != 30 for row in range(40)]
    assert torch.equal(run_block(block, values[21:22]), outputs[21:22])
    assert torch.equal(run_block(block, values[3:23]), outputs[3:23])
