"""Tapped hidden states, and draft heads against their implementations in torch."""

import shutil
from contextlib import closing

import numpy as np
import pytest
import torch

from specd.backends.protocol import ROOT_INDEX, CheckpointReference, Span, Vocabulary
from specd.backends.validation import validate_spec
from specd.errors import ModelError
from specd.models.heads.registry import has_mtp_layers
from tests.support.families import QWEN3_5_MOE
from tests.support.gguf_files import write_gguf
from tests.support.heads import (
    HEAD_WRITERS,
    compute_head_logits,
    compute_tapped_states,
    get_relative_error,
    load_head,
    load_tapped_target,
    make_head,
    make_random_states,
)
from tests.support.models import (
    VOCAB_SIZE,
    compute_logits,
    edit_json,
    edit_tensors,
    get_packed_weight_mtimes,
    load_backend,
    load_reference_model,
    make_model,
    make_random_tokens,
    make_spec,
    stack_logits,
)

TOKEN_IDS = make_random_tokens(140)
KINDS = ("eagle3", "mtp", "dflash", "dspark")


@pytest.fixture
def copy_head(get_head, tmp_path):
    def copy_head(layout):
        _, path, target_path = get_head(layout)
        path_copy = shutil.copytree(path, tmp_path / "head")
        return path_copy, path_copy if layout == "mtp" else target_path

    return copy_head


def run_head(path, target_path, **fields):
    """Return the head's logits at a fixed root, for fixed random states."""
    with closing(load_head(path, target_path, **fields)) as head:
        return compute_head_logits(head, make_random_states(head), TOKEN_IDS, root=70)


@pytest.mark.parametrize("family", ["llama", "qwen3_5"])
def test_taps_match_transformers_and_leave_logits_unchanged(head_targets, family):
    model = load_reference_model(head_targets[family])
    model.model.norm = torch.nn.Identity()  # transformers returns the last hidden state after this
    with torch.no_grad():
        hidden_states = model(torch.tensor([TOKEN_IDS]), output_hidden_states=True, use_cache=False).hidden_states
    tapped_layers = (len(hidden_states) - 1, 0, 2)
    expected = torch.cat([hidden_states[index][0] for index in tapped_layers], dim=-1).numpy()

    with (
        closing(load_backend(head_targets[family], tapped_layers=tapped_layers)) as tapped,
        closing(load_backend(head_targets[family])) as plain,
    ):
        states_without_logits = compute_tapped_states(tapped, TOKEN_IDS)
        assert get_relative_error(states_without_logits, expected) < 1e-3
        logits = compute_logits(tapped, TOKEN_IDS, chunk_size=len(TOKEN_IDS))
        assert np.array_equal(tapped.get_hidden_states(), states_without_logits)
        assert np.array_equal(logits, compute_logits(plain, TOKEN_IDS))


@pytest.mark.parametrize("layout", HEAD_WRITERS)
def test_head_logits_match_torch(get_head, layout):
    torch_head, path, target_path = get_head(layout)
    token_ids = torch.tensor([TOKEN_IDS])
    expected = torch_head.compute_logits(torch_head.compute_target_states(token_ids), token_ids)[0].numpy()

    with closing(load_tapped_target(path, target_path)) as target, closing(load_head(path, target_path)) as head:
        tapped_states = compute_tapped_states(target, TOKEN_IDS)
        start = 0
        for root in (1, 62, 63, 66, 130):  # some draft tokens are in a later page than their root
            logits = compute_head_logits(head, tapped_states, TOKEN_IDS, root, start)
            assert get_relative_error(logits, expected[root]) < 3e-3  # the 16-bit KV caches cause about 1e-3
            start = root


@pytest.mark.parametrize("layout", ["eagle3", "mtp"])
def test_batched_trees_match_separate_chains(get_head, layout):
    with closing(load_head(*get_head(layout)[1:], slot_count=3)) as head:
        states = head.project_states(make_random_states(head))

        def run_chain(indices):
            token_ids = [TOKEN_IDS[index] for index in indices]
            logits = head.forward([Span(2, 0, token_ids, hidden_states=states[indices])]).get_logits(0)
            return logits.copy(), head.get_hidden_states()[0].copy()

        expected = [run_chain([*range(5), *branch]) for branch in ([5, 7], [6, 8])] + [run_chain([*range(70)])]
        head.forward([Span(0, 0, TOKEN_IDS[:5], num_logits=0, hidden_states=states[:5])])
        tree = Span(0, 5, TOKEN_IDS[5:7], [ROOT_INDEX, ROOT_INDEX], num_logits=2, hidden_states=states[5:7])
        head.forward([tree, Span(1, 0, TOKEN_IDS[:60], num_logits=0, hidden_states=states[:60])])
        tree = Span(0, 5, TOKEN_IDS[5:9], [ROOT_INDEX, ROOT_INDEX, 0, 1], 2, 2, hidden_states=states[7:9])
        output = head.forward([tree, Span(1, 60, TOKEN_IDS[60:70], hidden_states=states[60:70])])

        for row, (expected_logits, expected_state) in enumerate(expected):
            assert np.array_equal(output.get_logits(row), expected_logits)
            assert np.array_equal(head.get_hidden_states()[row], expected_state)
            assert output.get_argmax(row) == output.get_top_tokens(row)[0][0] == expected_logits.argmax()


def test_batched_blocks_match_separate_blocks(get_head):
    with closing(load_head(*get_head("dspark")[1:], slot_count=3)) as head:
        tapped_states = make_random_states(head)
        expected = [compute_head_logits(head, tapped_states, TOKEN_IDS, root) for root in (9, 63)]
        states = head.project_states(tapped_states)
        mask_token_ids = [head.config.block.mask_token_id] * 2
        head.forward([Span(1, 0, [0] * 63, num_logits=0, hidden_states=states[:63])])
        head.forward(
            [
                Span(0, 0, [0] * 9 + [TOKEN_IDS[9], *mask_token_ids], num_logits=3, hidden_states=states[:9]),
                Span(2, 0, [0] * 5, num_logits=0, hidden_states=states[:5]),
                Span(1, 63, [TOKEN_IDS[63], *mask_token_ids], num_logits=3),
            ]
        )
        for _ in range(2):
            output = head.add_markov_term([4, 2], [TOKEN_IDS[64], TOKEN_IDS[11]])
            assert np.array_equal(stack_logits(output, 2), [expected[1][1], expected[0][2]])


@pytest.mark.parametrize(
    ("config_changes", "is_causal"),
    [
        ({}, False),
        ({"is_causal": True}, True),
        ({"causal_head": True}, True),
        ({"layer_types": ["sliding_attention"] * 2, "sliding_window": 9}, True),
        ({"layer_types": ["sliding_attention"] * 2, "sliding_window": 9, "is_causal": False}, False),
        ({"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 9}, False),
    ],
)
def test_block_attends_to_later_rows_unless_it_is_causal(copy_head, config_changes, is_causal):
    path, target_path = copy_head("dflash")
    edit_json(path / "config.json", **config_changes)
    with closing(load_head(path, target_path)) as head:
        logits = [head.forward([Span(0, 0, [5, 1, last], num_logits=2)]).get_logits(0).copy() for last in (1, 2)]
    assert np.array_equal(*logits) == is_causal


@pytest.mark.parametrize("is_causal", [True, False])
def test_sliding_window_of_a_block_ends_at_each_rows_position(copy_head, is_causal):
    path, target_path = copy_head("dflash")
    edit_json(path / "config.json", layer_types=["sliding_attention"] * 2, sliding_window=9, is_causal=is_causal)
    with closing(load_head(path, target_path)) as head:
        tapped_states = make_random_states(head)
        expected = compute_head_logits(head, tapped_states, TOKEN_IDS, root=72)
        tapped_states[:64] *= -1
        assert np.array_equal(compute_head_logits(head, tapped_states, TOKEN_IDS, root=72), expected)
        tapped_states[64] *= -1
        assert not np.array_equal(compute_head_logits(head, tapped_states, TOKEN_IDS, root=72), expected)


@pytest.mark.parametrize("layout", ["eagle3", "dflash"])
def test_ids_without_a_token_are_masked(copy_head, layout):
    path, target_path = copy_head(layout)
    edit_json(path / "config.json", dflash_config={"target_layer_ids": [0, 6], "mask_token_id": VOCAB_SIZE - 1})
    logits = run_head(path, target_path, vocabulary=Vocabulary(VOCAB_SIZE - 5, masked_token_ids=(17,)))
    expected = run_head(path, target_path)[:, :-5]
    expected[:, 17] = -np.inf
    assert np.array_equal(logits, expected)


@pytest.mark.parametrize("layout", KINDS)
def test_quantized_head_is_close_to_the_original(get_head, layout):
    _, path, target_path = get_head(layout)
    assert 1e-4 < get_relative_error(run_head(path, target_path, weights="int8"), run_head(path, target_path)) < 0.06


@pytest.mark.parametrize("weights", ["original", "int8"])
@pytest.mark.parametrize("layout", KINDS)
def test_head_with_nan_weights_loads_and_has_non_finite_logits(copy_head, layout, weights):
    path, target_path = copy_head(layout)

    def fill_with_nan(tensors):
        for name, tensor in tensors.items():
            if tensor.is_floating_point() and (layout != "mtp" or name.startswith("mtp.")):
                tensors[name] = torch.full_like(tensor, torch.nan, dtype=torch.bfloat16)

    edit_tensors(path, fill_with_nan)
    with closing(load_head(path, target_path, weights=weights)) as head, pytest.raises(FloatingPointError):
        compute_head_logits(head, make_random_states(head), TOKEN_IDS, root=5)


def make_moe_with_mtp(directory, dense_head):
    """Write a mixture of experts, whose MTP layer is a copy of its attention layer."""
    make_model(directory, dtype=torch.float32, **QWEN3_5_MOE)

    def add_mtp_tensors(tensors):
        layer_tensors = {name: tensor for name, tensor in tensors.items() if ".layers.1." in name}
        tensors |= {"mtp.layers.0." + name.split(".layers.1.")[1]: t.clone() for name, t in layer_tensors.items()}
        tensors |= {name: tensor for name, tensor in dense_head.weights.items() if ".layers." not in name}

    edit_tensors(directory, add_mtp_tensors)
    return directory


@pytest.mark.parametrize("is_moe", [False, True])
def test_mtp_block_of_a_gguf_file_matches_safetensors(get_head, tmp_path, is_moe):
    dense_head, path, _ = get_head("mtp")
    path = make_moe_with_mtp(tmp_path / "moe", dense_head) if is_moe else path
    gguf_path = write_gguf(path, tmp_path / "model.gguf")
    assert has_mtp_layers(make_spec(gguf_path).checkpoint)
    assert get_relative_error(run_head(gguf_path, gguf_path), run_head(path, path)) < 1e-3


def test_head_borrows_the_tables_of_a_quantized_gguf_target(tmp_path):
    target_path = make_model(tmp_path / "target", hidden_size=64, num_attention_heads=8, num_key_value_heads=4)
    make_head(target_path, tmp_path / "head", "dflash")
    gguf_path = write_gguf(target_path, tmp_path / "model.gguf", "Q8_0")
    error = get_relative_error(run_head(tmp_path / "head", gguf_path), run_head(tmp_path / "head", target_path))
    assert 1e-4 < error < 0.03


def test_packed_head_is_rebuilt_only_if_its_target_changes(copy_head, tmp_path):
    path, target_path = copy_head("dflash")
    target_path = shutil.copytree(target_path, tmp_path / "target")
    logits = run_head(path, target_path)
    mtimes = get_packed_weight_mtimes(tmp_path)
    run_head(path, target_path)
    assert get_packed_weight_mtimes(tmp_path) == mtimes
    edit_tensors(target_path, lambda tensors: tensors["lm_head.weight"].neg_())
    assert np.array_equal(run_head(path, target_path), -logits)


@pytest.mark.parametrize(
    ("modify", "expected_error"),
    [
        (lambda tensors: tensors.pop("d2t"), "lack the tensor d2t"),
        (lambda tensors: tensors.pop("lm_head.weight"), "lack the tensor lm_head.weight"),
        (lambda tensors: tensors.update(mask_hidden=torch.ones(3)), "tensor 'mask_hidden', which is not implemented"),
        (lambda tensors: tensors.update({"fc.weight": torch.ones(72, 144)}), r"config.json implies \(72, 216\)"),
    ],
)
def test_head_with_other_tensors_is_rejected(copy_head, modify, expected_error):
    path, target_path = copy_head("eagle3")
    spec = make_spec(path, head_target=CheckpointReference("target", str(target_path)))
    validate_spec(spec)
    edit_tensors(path, modify)
    with pytest.raises(ModelError, match=expected_error):
        validate_spec(spec)
