"""Whole models with quantized weights, and the estimate of their memory."""

import numpy as np
import pytest
import torch

from specd.backends.cuda.backend import CudaBackend
from specd.backends.cuda.checks.comparison import make_random_tensor, make_rows
from specd.backends.cuda.kernels.linear import run_linear
from specd.backends.cuda.memory_estimate import estimate_memory
from specd.backends.cuda.model import CudaModel
from specd.backends.cuda.weights.loader import WeightLoader
from specd.backends.native import array_names
from specd.checkpoint.readers import open_tensors
from specd.checkpoint.safetensors_reader import SafetensorsReader
from specd.models.config import LinearConfig
from specd.models.registry import read_model_config
from specd.models.tensor_view import TensorView
from specd.utils.progress import ignore_stage_progress
from tests.backends.cpu.test_quantized_checkpoints import HEAD_COUNTS, SIZES, write_mixed_gguf
from tests.checkpoint.quantized.test_reader import BLOCK_FORMATS, FLOAT_FORMATS, MODULE_NAME, SHAPE
from tests.checkpoint.quantized.writers import write_checkpoint
from tests.support.cuda import CUDA_MARKS
from tests.support.models import compute_logits, make_model, make_random_tokens, make_spec

pytestmark = CUDA_MARKS


def test_gguf_gives_the_logits_of_its_dequantized_values(tmp_path, backend_factory):
    path = write_mixed_gguf(make_model(tmp_path, attention_bias=True, mlp_bias=True, **SIZES), tmp_path / "mixed.gguf")
    token_ids = make_random_tokens(20)
    expected = compute_logits(backend_factory(path, weights="bf16"), token_ids)

    actual = compute_logits(CudaBackend(make_spec(path), ignore_stage_progress), token_ids)

    assert np.std(actual - expected) < 0.02 * expected.std()


@pytest.mark.parametrize("format_name", [*BLOCK_FORMATS, "gptq with groups of 24", "fp8 with partial blocks"])
def test_safetensors_module_gives_the_product_of_its_values(tmp_path, format_name):
    module = (BLOCK_FORMATS | FLOAT_FORMATS)[format_name](SHAPE)
    tensors = SafetensorsReader(write_checkpoint(tmp_path, module.config, {MODULE_NAME: module}))
    config = LinearConfig((TensorView(f"{MODULE_NAME}.weight", SHAPE),))
    matrix = WeightLoader(tensors, "original").load_matrix(array_names.DOWN, config)
    inputs = make_random_tensor(16, SHAPE[1], dtype=torch.float16)

    outputs = run_linear(matrix, make_rows(16, 16), inputs).sum(0).cpu().numpy()

    expected = inputs.cpu().double().numpy() @ module.weights.T
    assert np.std(outputs - expected) < (1e-3 if format_name in BLOCK_FORMATS else 1e-2) * expected.std()


@pytest.mark.parametrize(
    ("is_gguf", "is_tied", "weights"),
    [(False, True, "original"), (False, False, "bf16"), (False, True, "int4"), (True, True, "original")],
)
def test_memory_estimate_is_near_the_allocated_size(tmp_path, is_gguf, is_tied, weights):
    sizes = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64, **HEAD_COUNTS}
    path = make_model(tmp_path, tie_word_embeddings=is_tied, **sizes)
    if is_gguf:
        path = write_mixed_gguf(path, tmp_path / "mixed.gguf")
    spec = make_spec(path, weights=weights)
    checkpoint = spec.checkpoint
    tensors = open_tensors(checkpoint)
    config = read_model_config(checkpoint, "cuda", tensors)
    loader = CudaModel(config, spec, WeightLoader(tensors, weights), ignore_stage_progress).loader
    arrays = [loader.load_table(config.embeddings), *(part.weights for item in loader.matrices for part in item.parts)]
    file_bytes = sum((checkpoint.directory / file).stat().st_size for file in checkpoint.list_weight_files())

    estimate = estimate_memory(checkpoint, weights, file_bytes)

    allocated_bytes = sum({array.data_ptr(): array.nbytes for array in arrays}.values())
    assert estimate.weight_bytes == pytest.approx(allocated_bytes, rel=0.04)
    assert estimate.kv_bytes_per_token == len(config.layers) * 2 * 2 * 64 * loader.activation_dtype.itemsize
