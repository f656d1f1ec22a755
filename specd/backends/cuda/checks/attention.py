"""Checks a prefill of an attention block against torch. `invariance` then ties every other kind of pass to it."""

from copy import copy

import torch
from torch import Tensor

from specd.backends.cuda.batch import BatchView
from specd.backends.cuda.checks.comparison import make_random_tensor, validate_close
from specd.backends.cuda.checks.norm import compute_norm
from specd.backends.cuda.kernels.norm import Norm
from specd.backends.cuda.layers.attention import AttentionBlock

KeysAndValues = tuple[Tensor, Tensor]  # each [row, KV head, head_dim]
MAX_GAIN = 2.0  # with gains near 100, one query or key that rounds the other way exceeds the tolerance


def validate_attention(
    block: AttentionBlock, batch: BatchView, row_count: int, shared_kv: KeysAndValues | None = None
) -> KeysAndValues:
    """`batch` must be a chain of `row_count` tokens from position 0. Return the expected keys and values.

    A block with a `kv_source_layer` needs `shared_kv`, the result for that layer.
    """
    if norms := block.head_norms:
        block = copy(block)
        block.head_norms = norms._replace(gains=norms.gains.clamp(-MAX_GAIN, MAX_GAIN))
    config = block.config
    dtype = block.kv_layer.pages.dtype
    sizes = config.qkv_proj.output_sizes
    projections = make_random_tensor(1, batch.rows.capacity, sum(sizes), seed=len(sizes))
    actual = block.attend_projections(projections, batch)[:row_count]

    parts = [part.unflatten(1, (-1, config.head_dim)) for part in projections[0, :row_count].split(sizes, 1)]
    gates = parts.pop().sigmoid() if config.has_output_gate else 1.0
    positions = torch.arange(row_count, device=actual.device)
    queries = _rotate_heads(_normalize_heads(parts[0], block, 0), block, positions)
    if config.rope:
        context_counts = positions[:, None, None] // config.rope.original_context
        queries = queries * (1 + config.rope.query_scale_growth * context_counts.log1p())
    keys, values = shared_kv or (
        _rotate_heads(_normalize_heads(parts[1], block, 1), block, positions),
        _normalize_heads(parts[-1], block, 2),
    )
    # Rounding is that of the kernels, since large gains would make the softmax amplify it.
    head_keys, head_values = (
        part.to(dtype).float().repeat_interleave(config.query_group_size, 1) for part in (keys, values)
    )
    scores = config.scale * torch.einsum("qhd,khd->hqk", queries.to(dtype).float(), head_keys)
    distances = positions[:, None] - positions
    is_masked = (distances >= (config.window_size or row_count)) | ((distances < 0) & (not block.is_bidirectional))
    scores = scores.masked_fill(is_masked, -torch.inf)
    log_sums = scores.logsumexp(2, keepdim=True)
    if block.sinks is not None:
        log_sums = log_sums.logaddexp(block.sinks[:, None, None])
    expected = gates * torch.einsum("hqk,khd->qhd", (scores - log_sums).exp(), head_values)
    validate_close("attention", actual, expected, dtype)
    return keys, values


def _normalize_heads(heads: Tensor, block: AttentionBlock, index: int) -> Tensor:
    """`index` is 0 for the queries, 1 for the keys and 2 for the values."""
    norms = block.head_norms
    if norms is None or norms.epsilons[index] < 0:
        return heads
    return compute_norm(heads, Norm(norms.gains[index], norms.epsilons[index].item()))


def _rotate_heads(heads: Tensor, block: AttentionBlock, positions: Tensor) -> Tensor:
    if not block.config.rope:
        return heads
    pair_count = len(block.frequencies)
    angles = positions[:, None, None] * block.frequencies
    cosines, sines = (block.config.rope.attention_factor * part for part in (angles.cos(), angles.sin()))
    first, second, rest = heads.tensor_split([pair_count, 2 * pair_count], 2)
    return torch.cat([first * cosines - second * sines, second * cosines + first * sines, rest], 2)
