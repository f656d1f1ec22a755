"""The subprocess that decodes greedily with transformers, on the CPU in float32. It reads and writes JSON."""

import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from specd.check.golden import TOP_LOGPROB_COUNT, GoldenFile, RecordedCompletion
from specd.checkpoint.files import Checkpoint
from specd.checkpoint.gguf.checkpoint import open_checkpoint
from specd.checkpoint.quantized.config import get_quantization_method
from specd.checkpoint.readers import open_tensors

QUANTIZATION_KEYS = ("quantization_config", "compression_config")


def load_model(path: str, max_context: int) -> Any:
    """Return the model in float32, as a deployment with `max_context` computes it. A multimodal one gets only text."""
    checkpoint = open_checkpoint(path, Path(path))
    is_dequantized = get_quantization_method(checkpoint.config) is not None
    if is_dequantized:
        config = transformers.AutoConfig.for_model(**_remove_quantization_keys(checkpoint.config))
    else:
        config = transformers.AutoConfig.from_pretrained(path, trust_remote_code=False)
    _pin_longrope_factors(getattr(config, "text_config", config), max_context)
    is_causal_lm = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    auto_class = transformers.AutoModelForCausalLM if is_causal_lm else transformers.AutoModelForImageTextToText
    # transformers 4 defaults to these options. In 5, the default dtype would round a checkpoint's float32 tensors to
    # bf16, and the default implementation of experts supports only aligned sizes.
    is_version_4 = transformers.__version__.startswith("4.")
    options = {} if is_version_4 else {"dtype": torch.float32, "experts_implementation": "eager"}
    if is_dequantized:
        return _load_dequantized_model(checkpoint, auto_class, config, options).eval()
    model = auto_class.from_pretrained(path, config=config, use_safetensors=True, trust_remote_code=False, **options)
    return model.eval()


def _remove_quantization_keys(hf_config: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _remove_quantization_keys(value) if isinstance(value, dict) else value
        for key, value in hf_config.items()
        if key not in QUANTIZATION_KEYS
    }


def _load_dequantized_model(checkpoint: Checkpoint, auto_class: Any, config: Any, options: dict[str, Any]) -> Any:
    """Return the model with the tensors as specd reads them. transformers would need a library for each format."""
    state_dict = {
        name: torch.from_numpy(np.array(tensor.read_slice(*[slice(None)] * len(tensor.shape)), np.float32, order="C"))
        for name, tensor in open_tensors(checkpoint).list_readable_tensors().items()
    }
    with torch.device("meta"):  # an auto class takes no state_dict, so this only finds the model's class
        empty_model = auto_class.from_config(config, trust_remote_code=False)
    model, loading_info = type(empty_model).from_pretrained(
        None, config=empty_model.config, state_dict=state_dict, output_loading_info=True, **options
    )
    if loading_info["missing_keys"]:  # transformers has initialized them randomly
        sys.exit(f"the checkpoint lacks the tensor {min(loading_info['missing_keys'])}")
    return model


def _pin_longrope_factors(config: Any, max_context: int) -> None:
    """Use the long factors at every length if `max_context` needs them. transformers chooses in each forward pass."""
    parameters = getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None) or {}
    if "long_factor" not in parameters:
        return
    key = "original_max_position_embeddings"
    if max_context > (getattr(config, key, None) or parameters.get(key) or config.max_position_embeddings):
        parameters["short_factor"] = parameters["long_factor"]


@torch.no_grad()
def generate_completion(
    model: Any, label: str, prompt_token_ids: list[int], max_tokens: int, eos_token_ids: list[int]
) -> RecordedCompletion:
    model.generation_config = transformers.GenerationConfig()  # without the checkpoint's penalties and sampling
    output = model.generate(
        torch.tensor([prompt_token_ids]),
        attention_mask=torch.ones(1, len(prompt_token_ids), dtype=torch.long),
        max_new_tokens=max_tokens,
        do_sample=False,
        use_cache=True,  # SmolLM3's config disables it
        eos_token_id=eos_token_ids or None,
        pad_token_id=0,
        output_scores=True,
        return_dict_in_generate=True,
    )
    logprobs = []
    for logits in output.scores:  # [1, vocab_size]
        top = logits[0].log_softmax(0).topk(min(TOP_LOGPROB_COUNT, logits.shape[1]))
        logprobs.append(dict(zip(top.indices.tolist(), top.values.tolist(), strict=True)))
    token_ids = output.sequences[0, len(prompt_token_ids) :].tolist()
    return RecordedCompletion(label, prompt_token_ids, token_ids, logprobs)


def main() -> None:
    request = json.load(sys.stdin)
    result_file = sys.stdout
    sys.stdout = sys.stderr  # the libraries print to stdout too
    model = load_model(request["path"], request["max_context"])
    max_tokens = request["max_tokens"]
    completions = [
        generate_completion(model, prompt["label"], prompt["token_ids"], max_tokens, request["eos_token_ids"])
        for prompt in request["prompts"]
    ]
    origin = f"transformers {transformers.__version__} on the CPU, in float32"
    result_file.write(GoldenFile(request["model"], origin, completions).to_json())


if __name__ == "__main__":
    main()
