"""Loads a model with transformers, and replaces its attention and RMS norms with faster equivalents."""

from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import AttentionMaskInterface, sdpa_mask

from specd.backends.protocol import CUDA, ModelSpec
from specd.backends.torch.validation import validate_environment, validate_loading_info
from specd.backends.torch_logits import TORCH_DTYPES
from specd.checkpoint.readers import open_tensors
from specd.errors import ModelError
from specd.utils.formatting import get_first_line

GROUPED_ATTENTION = "specd_grouped"
MAX_GROUPED_QUERY_LENGTH = 32  # beyond this, repeating the mask costs more than the grouping saves


def load_model(spec: ModelSpec) -> Any:
    """Return the transformers model for `spec` on `spec.device`, ready for inference."""
    validate_environment(spec)
    stored_precision = open_tensors(spec.checkpoint).precision
    try:
        model, loading_info = transformers.AutoModelForCausalLM.from_pretrained(
            spec.path,
            dtype=TORCH_DTYPES["bf16" if spec.weights == "bf16" else stored_precision],
            use_safetensors=True,
            trust_remote_code=False,
            use_kernels=False,  # transformers would download and run kernels from the Hub
            output_loading_info=True,
        )
    except (ValueError, RuntimeError) as error:
        raise ModelError(f"The torch backend cannot run {spec.name}: {get_first_line(error)}.") from error
    validate_loading_info(spec, loading_info)
    # Copy on the CPU too. transformers leaves the tensors memory-mapped, where overwriting the file would change them.
    for tensor in (*model.parameters(), *model.buffers()):
        tensor.data = tensor.data.to(spec.device, copy=True)
    model.eval().requires_grad_(False)
    if model.config._attn_implementation == "sdpa" and model.is_backend_compatible():
        model.set_attn_implementation(GROUPED_ATTENTION)
    if spec.device == CUDA:
        fuse_norms(model)
    return model


def fuse_norms(model: Any) -> None:
    """Replace each RMS norm of `model` with torch's fused one, if that gives the same result.

    Most models implement RMS norm as eight small kernels.
    """
    for name, module in list(model.named_modules()):
        epsilon = getattr(module, "variance_epsilon", None)
        weight = getattr(module, "weight", None)
        if not type(module).__name__.endswith("RMSNorm") or epsilon is None or weight is None or weight.ndim != 1:
            continue
        fused_norm = torch.nn.RMSNorm(len(weight), eps=epsilon)
        fused_norm.weight = weight
        test_input = torch.linspace(-1, 3, len(weight)).to(weight)[None]
        expected = module(test_input).to(weight)
        if torch.allclose(fused_norm(test_input), expected, rtol=4 * torch.finfo(weight.dtype).eps, atol=1e-6):
            model.set_submodule(name, fused_norm)


def _compute_grouped_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> Any:
    """Compute grouped-query attention, with the query heads that share a KV head folded into the query axis.

    transformers would instead copy the KV cache for each query head.
    `query` is [batch_size, head_count, query_length, head_dim], and the output has the two middle axes swapped.
    """
    batch_size, head_count, query_length, head_dim = query.shape
    kv_head_count = key.shape[1]
    has_per_head_option = any(isinstance(option, Tensor) and option.is_floating_point() for option in options.values())
    if (
        head_count == kv_head_count
        or query_length > MAX_GROUPED_QUERY_LENGTH
        or attention_mask is None
        or attention_mask.shape[1] > 1
        or has_per_head_option
    ):
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    grouped_query = query.reshape(batch_size, kv_head_count, -1, head_dim)
    grouped_mask = attention_mask.repeat(1, 1, head_count // kv_head_count, 1)
    output, _ = sdpa_attention_forward(torch.nn.Identity(), grouped_query, key, value, grouped_mask, **options)
    output = output.transpose(1, 2).reshape(batch_size, head_count, query_length, -1)
    return output.transpose(1, 2).contiguous(), None


transformers.AttentionInterface.register(GROUPED_ATTENTION, _compute_grouped_attention)
AttentionMaskInterface.register(GROUPED_ATTENTION, sdpa_mask)
