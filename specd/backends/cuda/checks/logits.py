"""Checks the top tokens, log-probabilities and samples of a model's logits against a sort of the vocabulary."""

import numpy as np
import torch
from torch import Tensor

from specd.backends.cuda.capacity import get_bucket
from specd.backends.cuda.checks.comparison import KernelCheckError, make_random_tensor, make_rows, validate_close
from specd.backends.cuda.device import get_device
from specd.backends.cuda.logits.device_logits import DeviceLogits
from specd.backends.cuda.logits.output import DeviceLogitsOutput
from specd.backends.noise import compute_gumbel_noise, derive_noise_state, generate_random_bits
from specd.backends.protocol import NUM_TOP_TOKENS
from specd.backends.selection import Adjustments, Distribution, SelectionQuery

DISTRIBUTIONS = (  # one for each row. The last also gets adjustments and a mask.
    Distribution(temperature=1.0, top_k=0, top_p=1.0, min_p=0.0, seed=2**64 - 1),
    Distribution(temperature=2.0, top_k=0, top_p=0.1, min_p=0.0, seed=1),
    Distribution(temperature=1.5, top_k=40, top_p=0.6, min_p=0.0, seed=2),
    Distribution(temperature=0.7, top_k=0, top_p=0.9, min_p=0.05, seed=3),
)


def validate_logits(device_logits: DeviceLogits) -> None:
    """Raise KernelCheckError if a kernel of `device_logits` is wrong. This overwrites its values."""
    row_count = len(DISTRIBUTIONS)
    device_logits.begin_pass()
    device_logits.values[0, :row_count] = make_random_tensor(row_count, device_logits.values.shape[2])
    device_logits.launch_kernels(make_rows(get_bucket(row_count), row_count))
    output = device_logits.enqueue_rows(row_count)
    logits = np.stack([output.get_logits(row) for row in range(row_count)])
    _validate_top_tokens(output, torch.from_numpy(logits).to(get_device().torch_device))

    queries = [SelectionQuery(distribution, 1000 + row) for row, distribution in enumerate(DISTRIBUTIONS)]
    token_ids = np.arange(output.vocab_size)
    adjusted_ids = token_ids[::7]
    factors, offsets = (np.full(len(adjusted_ids), value, np.float32) for value in (2.0, 5.0))
    adjustments = Adjustments(adjusted_ids, factors, offsets)
    queries[-1] = queries[-1]._replace(shared_adjustments=adjustments, allowed_mask=token_ids % 3 != 1)
    originals = logits[-1, adjusted_ids]
    logits[-1, adjusted_ids] = np.where(originals > 0, originals / factors, originals * factors) + offsets
    logits[-1, 1::3] = -np.inf
    output.prefetch_rows(dict(enumerate(queries)))
    for row, query in enumerate(queries):
        prefetched = output.get_prefetched(row)
        assert prefetched
        actual_ids = [token_id for token_id, _ in prefetched[1][:1]]
        expected_id = _sample_by_sorting(torch.from_numpy(logits[row]), query)
        if actual_ids != [expected_id]:
            raise KernelCheckError(f"The kernel for sampling selects the tokens {actual_ids}, and torch {expected_id}.")


def _validate_top_tokens(output: DeviceLogitsOutput, logits: Tensor) -> None:
    count = min(2 * NUM_TOP_TOKENS, int(logits[0].isfinite().sum()))
    top_ids = logits.sort(descending=True, stable=True).indices[:, :count]
    expected_logprobs = logits.log_softmax(1).gather(1, top_ids).cpu()
    entries = output.compute_logprobs(0, top_ids[:, -1].tolist(), count)
    for row, (entry, expected_ids) in enumerate(zip(entries, top_ids.tolist(), strict=True)):
        actual_ids = [token_id for token_id, _ in (*output.get_top_tokens(row), *entry.top_logprobs)]
        if actual_ids != expected_ids[:NUM_TOP_TOKENS] + expected_ids or entry.rank != count:
            raise KernelCheckError("The kernel for the top tokens ranks them differently from torch.")
    actual_logprobs = torch.tensor([[logprob for _, logprob in entry.top_logprobs] for entry in entries])
    validate_close("log-probabilities", actual_logprobs, expected_logprobs, torch.float32)


def _sample_by_sorting(logits: Tensor, query: SelectionQuery) -> int:
    temperature, top_k, top_p, min_p, seed = query.distribution
    sorted_logits, token_ids = logits.to(get_device().torch_device).double().sort(descending=True, stable=True)
    probs = (sorted_logits[: top_k or None] / temperature).softmax(0)
    kept_count = int(((probs.cumsum(0) - probs < top_p) & (probs >= min_p * probs[0])).sum())
    kept_ids = token_ids[:kept_count].cpu().numpy()
    random_bits = generate_random_bits(np.uint64(derive_noise_state(seed, query.position)), kept_ids.view(np.uint64))
    return int(kept_ids[(logits.numpy()[kept_ids] + temperature * compute_gumbel_noise(random_bits)).argmax()])
