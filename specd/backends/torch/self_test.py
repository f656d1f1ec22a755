"""The reference of the test that a model passes as it loads: its own logits without a cache."""

from typing import Any

import torch
from torch import Tensor

from specd.backends.protocol import BackendLimits

TOKEN_COUNT = 12
# A fraction of the logits' standard deviation, by the weights' item size in bytes.
# Rounding to 16 bits causes an error of a few hundredths.
TOLERANCES = {2: 0.15, 4: 0.005}


def make_test_sequence(limits: BackendLimits) -> tuple[list[int], list[int]]:
    """Return the token ids of a prefix and of a suffix, which is at least as long."""
    num_tokens = min(TOKEN_COUNT, limits.max_context)
    token_ids = [(7 + 31 * position) % limits.vocab_size for position in range(num_tokens)]
    return token_ids[: num_tokens // 2], token_ids[num_tokens // 2 :]


def validate_suffix_logits(model: Any, prefix: list[int], suffix: list[int], actual: Tensor) -> None:
    """Raise ValueError unless `model` gives `actual`, of shape [len(suffix), model_vocab_size], without a cache."""
    input_ids = torch.tensor([prefix + suffix], device=actual.device)
    expected = model(input_ids=input_ids, use_cache=False).logits[0, len(prefix) :]
    relative_errors = (actual - expected).float().std(dim=1) / expected.float().std(dim=1)
    is_close = relative_errors.median() <= TOLERANCES[model.dtype.itemsize]
    # A model whose logits are not finite even without a cache loads, and then fails each request.
    if expected.isfinite().all() and not is_close:
        raise ValueError("the logits differ from those without a KV cache")
