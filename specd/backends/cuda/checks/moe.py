"""Checks the routing and the sum of a mixture of experts against torch."""

import torch
from torch import Tensor
from torch.nn import functional

from specd.backends.cuda.capacity import get_bucket
from specd.backends.cuda.checks.comparison import make_random_tensor, make_rows, validate_close
from specd.backends.cuda.kernels.norm import Norm
from specd.backends.cuda.kernels.routing import Routing, route_rows, sum_experts
from specd.backends.cuda.layers.moe import MoeBlock

ROW_COUNTS = (3, 50)  # routing takes one launch for the first, and two for the second


def validate_mixture(block: MoeBlock) -> None:
    """Raise KernelCheckError unless the kernels between the matrices of `block` agree with torch."""
    config = block.config
    width = config.router.input_size
    for count in ROW_COUNTS:
        rows = make_rows(get_bucket(count), count)
        logits = make_random_tensor(block.router.split_count, rows.capacity, sum(config.router.output_sizes))
        # The sum of the splits is exact, and has ties. There is no -0.0, which only the kernel ranks below 0.0.
        logits = (16 * logits).round().int() / 16
        # Here an expert multiplies its input by a vector.
        inputs = make_random_tensor(count, width, seed=1)
        factors = make_random_tensor(config.expert_count, width, seed=2)
        shared = None
        if block.shared_matrices:
            shared = make_random_tensor(block.shared_matrices[1].split_count, rows.capacity, width, seed=3)

        routing = route_rows(config, rows, logits)
        outputs = sum_experts(config, block.vectors, rows, routing, _apply_experts(routing, inputs, factors), shared)
        shared_outputs = None if shared is None else shared.sum(0)[:count]
        expected = _compute_reference(block, logits.sum(0)[:count], inputs, factors, shared_outputs)
        validate_close("mixtures of experts", outputs[0, :count], expected, torch.float32)


def _apply_experts(routing: Routing, inputs: Tensor, factors: Tensor) -> Tensor:
    """Return the outputs of the sorted rows that the tiles cover, and zeros for the others."""
    groups = routing.groups
    experts = [-1] * groups.capacity
    for expert, first_row, row_count in groups.tiles.tolist():
        for row in range(first_row, min(first_row + min(row_count, groups.tile_rows), groups.capacity)):
            experts[row] = expert
    indices = torch.tensor(experts, device=inputs.device)
    products = inputs[routing.sorted_rows % len(inputs)] * factors[indices % len(factors)]
    return (products * (indices >= 0)[:, None])[None]


def _compute_reference(
    block: MoeBlock, logits: Tensor, inputs: Tensor, factors: Tensor, shared_outputs: Tensor | None
) -> Tensor:
    config, vectors = block.config, block.vectors
    logits, shared_gates = logits[:, : config.expert_count], logits[:, config.expert_count :]
    experts = logits.argsort(dim=1, descending=True, stable=True)[:, : config.experts_per_token]
    weights = logits.softmax(1).gather(1, experts)
    if config.normalizes_weights:
        weights /= weights.sum(1, keepdim=True)
    if vectors.expert_scales is not None:
        weights *= vectors.expert_scales[experts]
    outputs = _normalize_rows(inputs * (weights[..., None] * factors[experts]).sum(1), vectors.routed_norm)
    if shared_outputs is not None:
        outputs += _normalize_rows(shared_outputs, vectors.shared_norm) * shared_gates.sigmoid().prod(1, keepdim=True)
    return outputs


def _normalize_rows(values: Tensor, norm: Norm | None) -> Tensor:
    return functional.rms_norm(values, values.shape[1:], *norm) if norm else values
