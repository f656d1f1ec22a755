"""Tapped hidden states and draft heads, against torch and the cpu backend."""

from contextlib import closing

import numpy as np
import pytest
import torch

from specd.backends.cuda.checks import row_copy as row_copy_check
from specd.backends.cuda.checks.comparison import KernelCheckError
from specd.backends.cuda.heads import backend as head_backend
from specd.backends.protocol import ROOT_INDEX, Span
from tests.support.cuda import CUDA_MARKS, skip_load_checks
from tests.support.heads import compute_head_logits, get_relative_error, load_head, make_random_states
from tests.support.models import load_backend, make_random_tokens, stack_logits

pytestmark = CUDA_MARKS
TOKEN_IDS = make_random_tokens(80)


@pytest.fixture
def load_cuda_head(get_head, monkeypatch):
    def load_cuda_head(layout, is_checked=False, **fields):
        if not (is_checked or torch.cuda.is_available()):
            monkeypatch.setattr(head_backend, "validate_blocks", lambda *arguments: None)
        return load_head(*get_head(layout)[1:], backend="cuda", max_context=80, **fields)

    return load_cuda_head


def test_selected_taps_match_the_cpu_backend(head_targets):
    span = Span(0, 0, TOKEN_IDS[:6], num_logits=0)
    states = []
    for backend_name in ("cuda", "cpu"):
        with skip_load_checks():
            backend = load_backend(head_targets["qwen3_5"], backend=backend_name, tapped_layers=(3, 0, 2))
        with closing(backend):
            backend.forward([span])
            states.append(backend.get_hidden_states()[[4, 1]].astype(np.float32))
    assert get_relative_error(*states) < 4e-3  # of bfloat16


@pytest.mark.parametrize("layout", ["eagle3, SpecForge 3.1", "eagle3, speculators", "mtp", "dflash", "dspark"])
def test_head_logits_match_torch(get_head, load_cuda_head, layout):
    torch_head = get_head(layout)[0]
    head = load_cuda_head(layout, is_checked=layout == "dflash")
    tapped_states = torch.from_numpy(make_random_states(head, len(TOKEN_IDS))).bfloat16().float()[None]
    # MTP's reference takes the last hidden state as transformers returns it, which is after the final norm.
    states = torch_head.target.model.norm(tapped_states) if layout == "mtp" else tapped_states
    expected = torch_head.compute_logits(states, torch.tensor([TOKEN_IDS]))[0].detach().numpy()
    for start, root in ((0, 63), (63, 66)):  # some draft tokens are in a later page than their root
        logits = compute_head_logits(head, tapped_states[0].numpy(), TOKEN_IDS, root, start)
        assert get_relative_error(logits, expected[root]) < 1e-4


def test_batch_with_both_kinds_of_state_matches_separate_passes(load_cuda_head):
    head = load_cuda_head("eagle3", slot_count=3)
    tapped_states = head.project_states(make_random_states(head, 8))
    head.forward([Span(0, 0, TOKEN_IDS[:3], hidden_states=tapped_states[:3])])
    own_states = head.get_hidden_states()[[0, 0]]
    spans = [
        Span(1, 0, TOKEN_IDS[:2], hidden_states=tapped_states[3:5]),
        Span(0, 3, [7, 8], [ROOT_INDEX, ROOT_INDEX], num_logits=2, hidden_states=own_states),
        Span(2, 0, TOKEN_IDS[:3], hidden_states=tapped_states[5:]),
    ]

    def run_spans(spans):
        logits = stack_logits(head.forward(spans), sum(span.num_logits for span in spans))
        return np.hstack([logits, head.get_hidden_states()])

    assert np.array_equal(run_spans(spans), np.vstack([run_spans([span]) for span in spans]))


def test_batched_blocks_match_separate_blocks(load_cuda_head):
    head = load_cuda_head("dspark", slot_count=2)
    tapped_states = make_random_states(head, 9)
    expected = [compute_head_logits(head, tapped_states, TOKEN_IDS, root) for root in (9, 4)]
    states = head.project_states(tapped_states)
    mask_token_ids = [head.config.block.mask_token_id] * 2
    head.forward(
        [
            Span(1, 0, [0] * 9 + [TOKEN_IDS[9], *mask_token_ids], num_logits=3, hidden_states=states),
            Span(0, 4, [TOKEN_IDS[4], *mask_token_ids], num_logits=3),
        ]
    )
    for _ in range(2):
        output = head.add_markov_term([4, 2], [TOKEN_IDS[5], TOKEN_IDS[11]])
        assert np.array_equal(stack_logits(output, 2), [expected[1][1], expected[0][2]])


def test_quantized_head_accepts_a_state_beyond_the_range_of_float16(get_head, load_cuda_head):
    head = load_cuda_head("dflash", weights="int8")
    tapped_states = make_random_states(head, 5)
    tapped_states[0, 3] = 1e6
    with closing(load_head(*get_head("dflash")[1:])) as cpu_head:
        expected = compute_head_logits(cpu_head, tapped_states, TOKEN_IDS, root=5)
    assert get_relative_error(compute_head_logits(head, tapped_states, TOKEN_IDS, root=5), expected) < 0.06


def test_check_detects_a_copy_without_its_addends(monkeypatch):
    copy_rows = row_copy_check.copy_rows
    monkeypatch.setattr(row_copy_check, "copy_rows", lambda *arguments: copy_rows(*arguments[:-1]))
    with pytest.raises(KernelCheckError, match="draft head's inputs"):
        row_copy_check.validate_row_copy(72, torch.bfloat16)
