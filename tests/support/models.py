"""Small random checkpoints written by transformers, and functions that run them."""

import copy
import json
import os
import platform
import random
from functools import cache
from pathlib import Path

import numpy as np
import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import decoders, pre_tokenizers

from specd.backends import loader
from specd.backends.cpu.auto_weights import has_bf16_dot
from specd.backends.protocol import ModelSpec, Span, Vocabulary
from specd.utils.system import get_cache_directory

VOCAB_SIZE = 301  # not a multiple of the tile width
MAX_CONTEXT = 512
SMOLLM_135M = "HuggingFaceTB/SmolLM2-135M-Instruct"
AUTO_WEIGHTS = "original" if platform.machine() != "x86_64" or has_bf16_dot() else "int12"  # of a bf16 checkpoint
CHATML_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
CORPUS = "the quick brown fox jumps over the lazy dog while another sleeps under these trees and nothing happens there"
TINY_CONFIG = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 72,
    "intermediate_size": 100,
    "num_hidden_layers": 2,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "head_dim": 8,
    "max_position_embeddings": MAX_CONTEXT,
    "tie_word_embeddings": False,
    "bos_token_id": None,
    "eos_token_id": None,
}


@cache
def train_tokenizer(corpus=CORPUS):
    """Return a byte-level BPE tokenizer with VOCAB_SIZE tokens."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=VOCAB_SIZE,
        special_tokens=["<|endoftext|>", "<|im_start|>", "<|im_end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([corpus], trainer)
    assert tokenizer.get_vocab_size() == VOCAB_SIZE
    return tokenizer


def get_model_class(config):
    is_multimodal = "text_config" in config.sub_configs
    return transformers.AutoModelForImageTextToText if is_multimodal else transformers.AutoModelForCausalLM


def make_config(family, outer_config=None, **config_overrides):
    """Return the transformers config that `make_model` uses for the same arguments."""
    config_values = {key: value for key, value in (TINY_CONFIG | config_overrides).items() if value is not ...}
    config = transformers.AutoConfig.for_model(family, **copy.deepcopy(config_values))
    if outer_config:
        config = transformers.AutoConfig.for_model(**copy.deepcopy(outer_config), text_config=config)
    return config


def make_model(
    directory,
    family="llama",
    dtype=torch.bfloat16,
    seed=0,
    shard_size="1GB",
    *,
    outer_config=None,
    distributions=None,
    **config_overrides,
):
    """Write a random checkpoint into `directory`, and return that path. An override of `...` omits its config key.

    The weights are large enough that attention, norms and biases all affect the logits.
    With `outer_config`, the checkpoint is multimodal, and `family` and the overrides describe its `text_config`.
    `distributions` maps a suffix of tensor names to their (mean, stddev). The last matching suffix applies.
    """
    torch.manual_seed(seed)
    config = make_config(family, outer_config, **config_overrides)
    model = get_model_class(config).from_config(config)
    for name, parameter in model.named_parameters():
        mean = 1.0 if "norm" in name else 0.0
        stddev = 1.3 * parameter.shape[-1] ** -0.5 if parameter.ndim == 2 else 0.3
        torch.nn.init.normal_(parameter, mean=mean, std=stddev)
    for suffix, (mean, stddev) in (distributions or {}).items():
        tensors = [tensor for name, tensor in model.state_dict().items() if name.endswith(suffix)]
        assert tensors, f"no tensor name ends with {suffix}"
        for tensor in tensors:
            torch.nn.init.normal_(tensor, mean=mean, std=stddev)
    model.to(dtype).save_pretrained(directory, max_shard_size=shard_size)
    train_tokenizer().save(str(directory / "tokenizer.json"))
    edit_json(directory / "tokenizer_config.json", chat_template=CHATML_TEMPLATE)
    return directory


def write_sparse_weights(directory):
    """Write all-zero bf16 weights for the config in `directory`. Only their header takes disk space."""
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(directory))
    entries = {}
    data_size = 0
    for name, tensor in model.state_dict().items():
        end_offset = data_size + 2 * tensor.numel()
        entries[name] = {"dtype": "BF16", "shape": list(tensor.shape), "data_offsets": [data_size, end_offset]}
        data_size = end_offset
    header = json.dumps(entries).encode()
    with Path(directory, "model.safetensors").open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(file.tell() + data_size)
    return directory


def edit_json(path, *removed_keys, **changes):
    content = json.loads(path.read_text()) if path.exists() else {}
    path.write_text(json.dumps({key: value for key, value in (content | changes).items() if key not in removed_keys}))


def edit_tensors(directory, modify):
    """Rewrite the checkpoint's weights after `modify` has changed the dict of its tensors."""
    tensors = {name: tensor.clone() for name, tensor in load_file(directory / "model.safetensors").items()}
    modify(tensors)
    save_file(tensors, directory / "model.safetensors", metadata={"format": "pt"})


def make_spec(directory, **fields):
    """Return a ModelSpec of the checkpoint for the cpu backend. `fields` override its defaults."""
    defaults = {
        "backend": "cpu",
        "name": directory.name,
        "path": str(directory),
        "weights": "original",
        "vocabulary": Vocabulary(VOCAB_SIZE),
        "max_context": MAX_CONTEXT,
        "slot_count": 1,
        "kv_cache_tokens": 4 * MAX_CONTEXT,
        "thread_count": 2,
    }
    return ModelSpec(**defaults | fields)


def load_backend(directory, **fields):
    """Load the checkpoint in this process. `fields` override the defaults of its ModelSpec."""
    return loader.load_backend(make_spec(directory, **fields), lambda stage, fraction: None)


def get_packed_weight_mtimes(directory):
    """Return the modification time of each cached weight file of the models in or below `directory`, by path."""
    # A literal "source" in the pattern could skip the dangling links of deleted models.
    source_links = [path for path in get_cache_directory().glob("compiled/*/*") if path.name == "source"]
    entries = [link.parent for link in source_links if link.resolve().is_relative_to(directory)]
    return {path: path.stat().st_mtime_ns for entry in entries for path in entry.glob("built/*/weights.bin")}


def make_random_tokens(count, seed=0):
    return random.Random(seed).choices(range(VOCAB_SIZE), k=count)


def stack_logits(logits_output, row_count):
    """Return the first rows of a LogitsOutput as an array of shape [row_count, vocab_size]."""
    return np.array([logits_output.get_logits(row) for row in range(row_count)])


def compute_logits(backend, token_ids, chunk_size=100, slot=0, start=0):
    """Prefill `token_ids` in chunks from position `start`, and return logits of shape [len(token_ids), vocab_size]."""
    logits = []
    for offset in range(0, len(token_ids), chunk_size):
        chunk = token_ids[offset : offset + chunk_size]
        logits_output = backend.forward([Span(slot, start + offset, chunk, num_logits=len(chunk))])
        logits.append(stack_logits(logits_output, len(chunk)))
    return np.concatenate(logits)


def load_reference_model(directory, dtype=torch.float32):
    model_class = get_model_class(transformers.AutoConfig.from_pretrained(directory))
    # The default implementation of experts requires rows of a multiple of 16 bytes.
    return model_class.from_pretrained(directory, dtype=dtype, experts_implementation="eager")


def generate_reference_tokens(directory, prompt_token_ids, count, **generation_options):
    """Return up to `count` greedy tokens from transformers in float32."""
    model = load_reference_model(directory)
    config = transformers.GenerationConfig(max_new_tokens=count, do_sample=False, pad_token_id=0, **generation_options)
    input_ids = torch.tensor([prompt_token_ids])
    output_ids = model.generate(input_ids, config, attention_mask=torch.ones_like(input_ids))
    return output_ids[0, len(prompt_token_ids) :].tolist()


def compute_reference_logits(directory, token_ids, dtype=torch.float32):
    """Return the logits of transformers, of shape [len(token_ids), vocab_size]."""
    model = load_reference_model(directory, dtype)
    with torch.no_grad():
        return model(torch.tensor([token_ids])).logits[0].float().numpy()


def flip_bit(path):
    """Corrupt the file as a failing disk would: its size and modification time stay the same."""
    content = bytearray(path.read_bytes())
    file_stat = path.stat()
    content[len(content) // 3] ^= 0x40
    path.write_bytes(content)
    os.utime(path, ns=(file_stat.st_atime_ns, file_stat.st_mtime_ns))
