"""Compiles a model's kernels for absent GPUs, and prints the architecture, name and shared memory of each as JSON.

Usage: python -m tests.backends.cuda.compile_kernels MODEL
"""

import json
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import torch

from specd.backends.cuda import graphs
from specd.backends.cuda.batch import Batch
from specd.backends.cuda.capacity import MAX_ROWS, ROW_BUCKETS
from specd.backends.cuda.checks.comparison import make_rows
from specd.backends.cuda.kernels import linear
from specd.backends.cuda.kernels.attention import choose_tile_sizes, compute_attention
from specd.backends.cuda.kernels.gating import apply_gates
from specd.backends.cuda.kernels.kv_move import MOVE_GROUP_SIZE, move_tokens
from specd.backends.cuda.kernels.routing import route_rows
from specd.backends.cuda.kernels.row_copy import copy_rows
from specd.backends.cuda.kernels.top_logits import LOGPROB_WORDS, compute_logprobs
from specd.backends.cuda.kv_cache import KVLayer
from specd.backends.cuda.launch import _is_compiling
from specd.backends.cuda.model import CudaModel
from specd.backends.cuda.weights.block_layout import make_block_layout
from specd.backends.cuda.weights.loader import WeightLoader
from specd.backends.native.array_names import GATE_UP
from specd.backends.protocol import ModelSpec, Vocabulary
from specd.checkpoint.gguf.ggml_encodings import GGML_ENCODINGS
from specd.checkpoint.readers import open_tensors
from specd.models.config import GELU_TANH
from specd.models.registry import read_model_config
from tests.standins.compile_target import select_compile_target

# Each layout takes about a second to compile, so the architectures divide these between them.
GGML_TYPES = {80: ("Q8_0", "IQ2_S"), 90: ("Q6_K", "MXFP4")}


def launch_model(path, ggml_types):
    """Launch the first bucket, which has the smallest tiles, and the kernels that have larger tiles in the last."""
    spec = ModelSpec("cuda", path.name, str(path), "original", Vocabulary(1 << 20), 512, 1, 512, 1)
    tensors = open_tensors(spec.checkpoint)
    config = read_model_config(spec.checkpoint, "cuda", tensors)
    model = CudaModel(config, spec, WeightLoader(tensors, spec.weights), lambda stage, fraction: None)
    model.run_layers(ROW_BUCKETS[0])
    model.run_lm_head(ROW_BUCKETS[0])
    move_tokens(model.kv_caches[0].pages, [-1, -1] * MOVE_GROUP_SIZE)
    requests, outputs = (torch.zeros(1, size, dtype=torch.int32) for size in (3, LOGPROB_WORDS))
    compute_logprobs(model.logits._buffers, requests, outputs)

    batch, layer = model.batch.create_view(MAX_ROWS), model.layers[-1]
    inputs = torch.zeros(MAX_ROWS, config.hidden_size, dtype=model.loader.activation_dtype)
    layer.mixer.run_normalized(inputs, batch)
    moe = layer.feed_forward
    routing = route_rows(moe.config, batch.rows, torch.zeros(1, MAX_ROWS, sum(moe.config.router.output_sizes)))
    linear.run_expert_linear(moe._expert_matrices[0], routing.groups, inputs, routing.sorted_rows)
    launch_quantized_products(WeightLoader(tensors, "int4"), config.layers[0].mlp, ggml_types)


def launch_quantized_products(loader, mlp, ggml_types):
    """Launch int4 in the last bucket, and `ggml_types` in the first."""
    matrix = loader.load_matrix(GATE_UP, mlp.gate_up_proj, mlp.activation)
    (part,) = matrix.parts
    cases = [(make_block_layout(GGML_ENCODINGS[name]), ROW_BUCKETS[0]) for name in ggml_types]
    for layout, capacity in [*cases, (part.layout, MAX_ROWS)]:
        parts = (replace(part, layout=replace(layout, adjacent_pairs=part.layout.adjacent_pairs)),)
        inputs = torch.zeros(capacity, matrix.input_size, dtype=matrix.activation_dtype)
        linear.run_linear(replace(matrix, parts=parts), make_rows(capacity, capacity), inputs)


def launch_largest_heads():
    """Launch the attention of Gemma 4's global layers."""
    config = SimpleNamespace(
        head_dim=512, head_count=8, kv_head_count=1, query_group_size=8, scale=1.0, window_size=None
    )
    queries = torch.zeros(ROW_BUCKETS[0], config.head_count, config.head_dim, dtype=torch.bfloat16)
    batch = Batch(SimpleNamespace(max_context=512, slot_count=1), [None], choose_tile_sizes([config], queries.dtype))
    compute_attention(batch.create_view(len(queries)), config, queries, KVLayer(queries, 0))


def launch_optional_kernels():
    """Launch those that only some families or checkpoints need."""
    rows = make_rows(16, 16)
    values = torch.zeros(16, 256)
    apply_gates(rows, values[None], values, GELU_TANH, torch.bfloat16)
    copy_rows(rows, values[None], values.half())
    linear._permute_inputs(rows, values.half(), None, torch.zeros(1, 256, dtype=torch.int32))


def main(path):
    graphs.GraphSet.__init__ = lambda graph_set: None
    graphs.GraphSet.capture_buckets = lambda graph_set, function, buckets: function(buckets[0])
    _is_compiling.set(True)  # unlike `compile_only`, this raises the compiler's errors
    kernels = {}
    for architecture, ggml_types in GGML_TYPES.items():
        kernels[architecture] = select_compile_target(architecture, multiprocessor_count=1)  # for large tiles
        launch_model(Path(path), ggml_types)
        launch_optional_kernels()
    kernels[86] = select_compile_target(86)
    launch_largest_heads()
    print(json.dumps([(key, kernel["name"], kernel["shared"]) for key, group in kernels.items() for kernel in group]))


if __name__ == "__main__":
    main(*sys.argv[1:])
