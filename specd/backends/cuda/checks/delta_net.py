"""Checks the kernels of a gated delta net against torch."""

import torch
from torch import Tensor
from torch.nn import functional

from specd.backends.cuda.capacity import ROW_BUCKETS
from specd.backends.cuda.checks.comparison import make_random_tensor, make_rows, validate_close
from specd.backends.cuda.kernels.delta_net import L2_NORM_EPSILON, run_delta_net
from specd.backends.cuda.layers.delta_net import DeltaNetBlock
from specd.backends.cuda.recurrent_cache import CudaRecurrentCache
from specd.backends.protocol import ROOT_INDEX, Span

# A chain whose last tokens stay uncommitted, then a tree that makes the kernel restore its state and replay records.
CHAIN_LENGTH = 5
TREE_PARENT_INDICES = (ROOT_INDEX, 0, 0, 1, 2, 4)


def validate_delta_net(block: DeltaNetBlock) -> None:
    """Raise KernelCheckError unless the kernels between the matrices of `block` agree with torch."""
    dtype, capacity = block.input_proj.activation_dtype, ROW_BUCKETS[0]
    cache = CudaRecurrentCache({0: block.config}, 1, dtype)
    spans = [
        Span(0, 0, [0] * CHAIN_LENGTH, commit_length=CHAIN_LENGTH - 2),
        Span(0, CHAIN_LENGTH, [0] * len(TREE_PARENT_INDICES), TREE_PARENT_INDICES, commit_length=CHAIN_LENGTH - 1),
    ]
    outputs, projections, gates = [], [], []
    for seed, span in enumerate(spans):
        count = span.num_scheduled_tokens
        input_partials, gate_partials = (
            make_random_tensor(matrix.split_count, capacity, sum(config.output_sizes), seed=seed)
            for matrix, config in (
                (block.input_proj, block.config.input_proj),
                (block.gate_proj, block.config.gate_proj),
            )
        )
        input_partials = (256 * input_partials).round() / 256  # so that their sum is exact, in any order
        cache.begin_pass([span])
        storage, rows = cache.get_layer_storage(0), make_rows(capacity, count)
        outputs.append(run_delta_net(block.config, block.vectors, storage, rows, input_partials, gate_partials)[:count])
        cache.end_pass([span])
        projections.append(input_partials.sum(0)[:count])
        gates.append(gate_partials.sum(0)[:count])
    parents = [*range(ROOT_INDEX, CHAIN_LENGTH - 1), *(CHAIN_LENGTH + index for index in TREE_PARENT_INDICES)]
    expected = _compute_reference(block, torch.cat(projections), torch.cat(gates), parents)
    validate_close("gated delta nets", torch.cat(outputs), expected, dtype)


def _compute_reference(block: DeltaNetBlock, projections: Tensor, gates: Tensor, parents: list[int]) -> Tensor:
    config, vectors = block.config, block.vectors
    head_count, key_size = config.value_head_count, config.key_head_count * config.key_dim
    output_gates, inputs = projections.split(config.input_proj.output_sizes, dim=1)
    inputs = inputs.to(block.input_proj.activation_dtype).float()
    strengths = gates[:, :head_count].sigmoid()
    decays = (-vectors.decay_rates.exp() * functional.softplus(gates[:, head_count:] + vectors.decay_biases)).exp()
    windows = {ROOT_INDEX: torch.zeros_like(vectors.taps)}
    states = {ROOT_INDEX: inputs.new_zeros(head_count, config.key_dim, config.value_dim)}
    outputs = []
    for node, parent in enumerate(parents):
        windows[node] = torch.cat([windows[parent][1:], inputs[node, None]])
        channels = functional.silu((windows[node] * vectors.taps).sum(0))
        heads = channels[: 2 * key_size].view(2, config.key_head_count, config.key_dim, 1)
        heads = heads * (heads.square().sum(2, keepdim=True) + L2_NORM_EPSILON).rsqrt()
        query, key = heads.repeat_interleave(head_count // config.key_head_count, dim=1)
        state = states[parent] * decays[node, :, None, None]
        delta = strengths[node, :, None] * (channels[2 * key_size :].view(head_count, -1) - (key * state).sum(1))
        states[node] = state + key * delta[:, None]
        outputs.append((query * states[node]).sum(1) * config.key_dim**-0.5)
    normalized = functional.rms_norm(torch.stack(outputs), [config.value_dim], *vectors.head_norm)
    return normalized.flatten(1) * functional.silu(output_gates)
