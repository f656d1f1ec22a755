"""Writes a target and a draft checkpoint with random weights, which agree on a chosen fraction of the tokens.

The layers add little to the residual stream, so each model maps a token to its successor in one long cycle. The draft's
successor is wrong for some tokens. No token repeats, so n-gram lookup finds nothing.
"""

import json
import math
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path

import tokenizers
import torch
from torch import Tensor

from scripts.gpu_benchmark.timing import DEVICE
from scripts.gpu_benchmark.workload import Benchmark, ModelShape

WEIGHT_STDDEV = 0.02
RESIDUAL_SCALE = 0.01  # of the matrices that write to the residual stream
TARGET_TOP_PROB = 0.9997
WRITER_THREAD_COUNT = 8


def write_pair(benchmark: Benchmark) -> None:
    """Write the directories `target` and `draft`, unless an earlier run has written the same ones."""
    workload = benchmark.workload
    directory = benchmark.pair_directory
    description = repr((workload.target, workload.draft, benchmark.acceptance_rate))
    stamp_path = directory / "pair.txt"
    if stamp_path.exists():
        if stamp_path.read_text() == description:
            return
        for role in ("target", "draft"):
            shutil.rmtree(directory / role, ignore_errors=True)
    elif any((directory / role).exists() for role in ("target", "draft")):
        raise FileExistsError(f"{directory} has a target or draft that this script did not write.")
    directory.mkdir(parents=True, exist_ok=True)
    stamp_path.write_text("incomplete")

    torch.manual_seed(0)
    vocab_size = workload.target.vocab_size
    cycle = torch.randperm(vocab_size)
    successors = torch.empty_like(cycle).index_copy_(0, cycle, cycle.roll(-1))
    wrong_ids = torch.randperm(vocab_size)[: round((1 - benchmark.acceptance_rate) * vocab_size)]
    draft_successors = successors.index_copy(0, wrong_ids, successors[wrong_ids.roll(1)])
    _write_checkpoint(directory / "target", workload.target, successors, TARGET_TOP_PROB)
    _write_checkpoint(directory / "draft", workload.draft, draft_successors, benchmark.acceptance_rate)
    stamp_path.write_text(description)


def _write_checkpoint(directory: Path, shape: ModelShape, successors: Tensor, top_prob: float) -> None:
    """Write a Llama that gives `successors[token_id]` a probability of about `top_prob` after `token_id`."""
    directory.mkdir()
    top_logit = math.log(shape.vocab_size * top_prob / (1 - top_prob))
    embeddings = _create_matrix(shape.vocab_size, shape.hidden_size, stddev=1.0)
    lm_head = torch.empty_like(embeddings)
    lm_head[successors.to(DEVICE)] = embeddings * (top_logit / shape.hidden_size)
    shards = [
        {"model.embed_tokens.weight": embeddings},
        {"lm_head.weight": lm_head, "model.norm.weight": torch.ones(shape.hidden_size, dtype=torch.bfloat16)},
        *(_create_layer(shape, index) for index in range(shape.num_hidden_layers)),
    ]
    files = [f"model-{index + 1:05}-of-{len(shards):05}.safetensors" for index in range(len(shards))]
    with ThreadPoolExecutor(WRITER_THREAD_COUNT) as executor:
        list(executor.map(_write_safetensors, [directory / file for file in files], shards))
    weight_map = {name: file for file, shard in zip(files, shards, strict=True) for name in shard}
    (directory / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    (directory / "config.json").write_text(json.dumps(create_config(shape)))

    vocab = {f"w{token_id}": token_id for token_id in range(shape.vocab_size)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocab, unk_token="w0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(directory / "tokenizer.json"))
    (directory / "tokenizer_config.json").write_text(json.dumps({"chat_template": "{{ messages[-1].content }}"}))


def create_config(shape: ModelShape) -> dict[str, object]:
    return asdict(shape) | {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "dtype": "bfloat16",
        "max_position_embeddings": 32_768,
        "tie_word_embeddings": False,
        "eos_token_id": None,
    }


def _create_layer(shape: ModelShape, index: int) -> dict[str, Tensor]:
    hidden_size = shape.hidden_size
    tensors = {
        "input_layernorm": torch.ones(hidden_size, dtype=torch.bfloat16),
        "post_attention_layernorm": torch.ones(hidden_size, dtype=torch.bfloat16),
        "self_attn.q_proj": _create_matrix(hidden_size, hidden_size),
        "self_attn.k_proj": _create_matrix(shape.kv_size, hidden_size),
        "self_attn.v_proj": _create_matrix(shape.kv_size, hidden_size),
        "self_attn.o_proj": _create_matrix(hidden_size, hidden_size, WEIGHT_STDDEV * RESIDUAL_SCALE),
        "mlp.gate_proj": _create_matrix(shape.intermediate_size, hidden_size),
        "mlp.up_proj": _create_matrix(shape.intermediate_size, hidden_size),
        "mlp.down_proj": _create_matrix(hidden_size, shape.intermediate_size, WEIGHT_STDDEV * RESIDUAL_SCALE),
    }
    return {f"model.layers.{index}.{name}.weight": tensor for name, tensor in tensors.items()}


def _create_matrix(row_count: int, column_count: int, stddev: float = WEIGHT_STDDEV) -> Tensor:
    return torch.empty(row_count, column_count, dtype=torch.bfloat16, device=DEVICE).normal_(std=stddev)


def _write_safetensors(path: Path, tensors: dict[str, Tensor]) -> None:
    """Write bfloat16 `tensors`. The copies and the writes release the GIL, so several threads overlap."""
    entries = {}
    offset = 0
    for name, tensor in tensors.items():
        entries[name] = {"dtype": "BF16", "shape": list(tensor.shape), "data_offsets": [offset, offset + tensor.nbytes]}
        offset += tensor.nbytes
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        for tensor in tensors.values():
            file.write(tensor.cpu().view(torch.uint8).numpy())
