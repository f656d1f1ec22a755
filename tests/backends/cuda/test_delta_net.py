"""The gated delta net's kernels and cache, on one layer."""

import random

import pytest
import torch

from specd.backends.cuda.capacity import MAX_LOGITS_ROWS, get_bucket
from specd.backends.cuda.checks.comparison import KernelCheckError, make_random_tensor, make_rows
from specd.backends.cuda.checks.delta_net import validate_delta_net
from specd.backends.cuda.kernels import delta_net
from specd.backends.cuda.layers.delta_net import DeltaNetBlock
from specd.backends.cuda.recurrence_layout import count_recurrent_bytes
from specd.backends.cuda.recurrent_cache import CudaRecurrentCache
from specd.backends.cuda.weights.loader import WeightLoader
from specd.backends.native.cache_shapes import find_delta_nets
from specd.backends.protocol import ROOT_INDEX, SNAPSHOT_TAIL_TOKENS, Span
from specd.checkpoint.files import Checkpoint
from specd.checkpoint.readers import open_tensors
from specd.models.registry import read_model_config
from tests.support.cuda import CUDA_MARKS
from tests.support.families import FAMILY_OPTIONS
from tests.support.models import VOCAB_SIZE, make_model, make_random_tokens

pytestmark = CUDA_MARKS
LAYER_INDEX = 2  # the second delta net, whose storage has an offset
SLOT_COUNT = 3
TOKEN_IDS = make_random_tokens(24)


class LayerRunner:
    """Runs the kernels on projections that depend only on the token, and have two splits."""

    def __init__(self, directory):
        checkpoint = Checkpoint("model", directory)
        tensors = open_tensors(checkpoint)
        self.model_config = read_model_config(checkpoint, "cuda", tensors)
        nets = find_delta_nets(self.model_config)
        loader = WeightLoader(tensors, "original")
        self.cache = CudaRecurrentCache(nets, SLOT_COUNT, loader.activation_dtype)
        self.block = DeltaNetBlock(nets[LAYER_INDEX], loader, self.cache, LAYER_INDEX)
        matrices = (self.block.config.input_proj, self.block.config.gate_proj)
        self.tables = [make_random_tensor(2, VOCAB_SIZE, sum(matrix.output_sizes)) for matrix in matrices]

    def run_spans(self, *spans):
        token_ids = [token_id for span in spans for token_id in span.token_ids[span.num_computed_tokens :]]
        rows = make_rows(get_bucket(len(token_ids)), len(token_ids))
        partials = [table[:, token_ids + [0] * (rows.capacity - len(token_ids))] for table in self.tables]
        storage = self.cache.get_layer_storage(LAYER_INDEX)
        self.cache.begin_pass(spans)
        outputs = delta_net.run_delta_net(self.block.config, self.block.vectors, storage, rows, *partials)
        self.cache.end_pass(spans)
        return outputs[: len(token_ids)]

    def run_chain(self, token_ids):
        self.cache.free_slot(SLOT_COUNT - 1)
        return self.run_spans(Span(SLOT_COUNT - 1, 0, token_ids))


@pytest.fixture
def runner(get_family_model):
    return LayerRunner(get_family_model("qwen3_5_text"))


def get_path(parent_indices, index):
    return [] if index == ROOT_INDEX else [*get_path(parent_indices, parent_indices[index]), index]


@pytest.mark.parametrize(("key_dim", "value_dim", "dtype"), [(128, 256, torch.bfloat16), (40, 24, torch.float32)])
def test_kernels_agree_with_torch(tmp_path, key_dim, value_dim, dtype):
    sizes = {"linear_key_head_dim": key_dim, "linear_value_head_dim": value_dim, "linear_num_value_heads": 4}
    directory = make_model(tmp_path, **FAMILY_OPTIONS["qwen3_5_text"] | sizes, dtype=dtype)
    validate_delta_net(LayerRunner(directory).block)


def test_check_detects_a_state_that_is_not_restored(runner, monkeypatch):
    validate_delta_net(runner.block)
    monkeypatch.setattr("specd.backends.cuda.recurrence_steps.RESTORE", 0)
    with pytest.raises(KernelCheckError, match="gated delta nets"):
        validate_delta_net(runner.block)


def test_outputs_are_independent_of_chunking_and_of_other_spans(runner):
    expected = runner.run_chain(TOKEN_IDS)
    start = 0
    for index, size in enumerate((1, 1, 2, 17, 3)):
        other_span = Span(1, 2 * index, [5, 6])
        outputs = runner.run_spans(other_span, Span(0, start, TOKEN_IDS[start : start + size]))
        assert torch.equal(outputs[2:], expected[start : start + size])
        start += size


def test_tree_that_grows_and_is_compacted_has_the_outputs_of_chains(runner):
    generator = random.Random(0)
    prefix = TOKEN_IDS[:4]
    runner.run_spans(Span(0, 0, prefix, commit_length=2))
    parent_indices = [generator.randint(max(ROOT_INDEX, index - 5), index - 1) for index in range(14)]
    token_ids = make_random_tokens(14, seed=1)
    first_outputs = runner.run_spans(Span(0, 4, token_ids[:9], parent_indices[:9], commit_length=3))
    outputs = torch.cat([first_outputs, runner.run_spans(Span(0, 4, token_ids, parent_indices, 1, 9))])
    for leaf in set(range(14)) - set(parent_indices):
        path = get_path(parent_indices, leaf)
        assert torch.equal(outputs[path], runner.run_chain(prefix + [token_ids[index] for index in path])[4:])

    path = get_path(parent_indices, 13)
    runner.cache.compact_tree(0, 4, path)
    expected = runner.run_chain([*prefix, *(token_ids[index] for index in path), 7])
    assert torch.equal(runner.run_spans(Span(0, 4 + len(path), [7])), expected[-1:])


def test_snapshot_and_its_source_continue_independently(runner):
    runner.run_spans(Span(0, 0, TOKEN_IDS[:8], commit_length=4))
    runner.cache.share_prefix(0, 1, 6)
    outputs = runner.run_spans(Span(0, 8, [1, 2]), Span(1, 6, [3, 4]))
    assert torch.equal(outputs[:2], runner.run_chain([*TOKEN_IDS[:8], 1, 2])[-2:])
    assert torch.equal(outputs[2:], runner.run_chain([*TOKEN_IDS[:6], 3, 4])[-2:])


def test_pools_hold_the_largest_passes_of_a_target_and_refuse_more(runner):
    cache = runner.cache
    draft_count = MAX_LOGITS_ROWS // SLOT_COUNT
    length = 0
    for _ in range(3):  # each slot keeps its rejected draft tokens until its next pass ends
        token_ids = [0] * (40 + draft_count)
        commit_length = length + 40 - SNAPSHOT_TAIL_TOKENS
        spans = [Span(slot, length, token_ids, commit_length=commit_length) for slot in range(SLOT_COUNT)]
        assert cache.can_allocate(spans)
        cache.begin_pass(spans)
        cache.end_pass(spans)
        length += 40
    assert not cache.can_allocate([Span(slot, length, [0] * 200, commit_length=length) for slot in range(SLOT_COUNT)])


def test_estimate_equals_the_allocated_bytes(runner):
    cache = runner.cache
    allocated_bytes = cache.states.nbytes + cache.inputs.nbytes + cache.operands.nbytes
    assert count_recurrent_bytes(runner.model_config, SLOT_COUNT, cache.inputs.itemsize) == allocated_bytes
