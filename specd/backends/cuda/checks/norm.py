"""Checks the kernels around the residual stream against torch."""

import torch
from torch import Tensor

from specd.backends.cuda.checks.comparison import make_random_tensor, make_rows, validate_close
from specd.backends.cuda.checks.linear import compute_activation
from specd.backends.cuda.kernels.embedding import look_up_embeddings
from specd.backends.cuda.kernels.gating import apply_gates
from specd.backends.cuda.kernels.norm import Norm, Update, normalize_rows
from specd.models.config import ActivationConfig

CAPACITY, ROW_COUNT = 16, 11


def compute_norm(values: Tensor, norm: Norm | None) -> Tensor:
    """Return the RMS normalization of the last axis, in torch."""
    return torch.nn.functional.rms_norm(values, values.shape[-1:], *norm) if norm else values


def validate_norm(width: int, dtype: torch.dtype) -> None:
    values, partials = make_random_tensor(CAPACITY, width), make_random_tensor(2, CAPACITY, width, seed=1)
    norm, output_norm = (Norm(make_random_tensor(width, seed=seed), 0.1) for seed in (2, 3))
    expected_values = (values + 0.5 * compute_norm(partials.sum(0), output_norm)) * 1.5
    outputs = torch.empty_like(values, dtype=dtype)
    normalize_rows(
        make_rows(CAPACITY, ROW_COUNT), values, norm, outputs, update=Update(partials, output_norm, 0.5, 1.5)
    )
    validate_close("the residual stream", values[:ROW_COUNT], expected_values[:ROW_COUNT], torch.float32)
    validate_close("the norms", outputs[:ROW_COUNT], compute_norm(expected_values, norm)[:ROW_COUNT], dtype)


def validate_embeddings(table: Tensor) -> None:
    token_ids = torch.linspace(0, len(table) - 1, CAPACITY, device=table.device).int()
    outputs = make_random_tensor(CAPACITY, table.shape[1])
    look_up_embeddings(make_rows(CAPACITY, CAPACITY), token_ids, table, 2.0, outputs, token_ids)
    validate_close("the embeddings", outputs, 2 * table[token_ids].float(), torch.float32)


def validate_gating(width: int, activation: ActivationConfig, dtype: torch.dtype) -> None:
    gates, values = make_random_tensor(1, CAPACITY, width), make_random_tensor(CAPACITY, width, seed=1)
    outputs = apply_gates(make_rows(CAPACITY, CAPACITY), gates, values, activation, dtype)
    validate_close("the layer inputs", outputs, compute_activation(activation, gates[0], values), dtype)
