"""What lookup learns from earlier requests and forward passes, and that it stays within one cache salt."""

import gc
import sys

import pytest

from specd.backends.protocol import ROOT_INDEX
from specd.draft_proc import lookup
from specd.ipc.messages import NOT_VERIFIED, REJECTED
from tests.draft_proc.helpers import ScriptedSequence, create_worker
from tests.support.draft_link import SLOW_TARGET_BUDGET, connect_draft_client, make_draft_handler
from tests.support.scheduling import SAMPLING_PARAMS, get_token_ids, make_request, run_requests

pytestmark = pytest.mark.usefixtures("only_draft_model")

CASE_BIT = 0x20  # of an ASCII letter


def record_output(worker, text, cache_salt=0, **budget):
    """Run a sequence that outputs `text`, one token in each pass. The target's second choices have the other case."""
    sequence = ScriptedSequence(worker, b"<", cache_salt)
    sequence.commit_and_propose(text[:1], **budget)
    for token_id in text[1:]:
        sequence.commit_and_propose([token_id], top_texts=[[token_id, token_id ^ CASE_BIT]], **budget)
    sequence.close()


def propose_after(worker, text, cache_salt=0, **budget):
    sequence = ScriptedSequence(worker, b">", cache_salt)
    proposal = sequence.commit_and_propose(text, **budget)
    sequence.close()
    return proposal


def get_best_branch(proposal):
    """Return the tokens of the branch that takes the most probable child of each node."""
    branch = []
    index = ROOT_INDEX
    while index in proposal.parent_indices:
        index = proposal.parent_indices.index(index)
        branch.append(proposal.draft_token_ids[index])
    return bytes(branch)


def test_history_continues_earlier_output_after_longest_context():
    worker = create_worker()
    for text in (b"12345abcDEFGHIJKLM", b"67890abcnopqrstuvw", b"67890abcnopqrstuvw"):
        record_output(worker, text)
    proposal = propose_after(worker, b"12345abc", seconds_per_token=1e-9)
    assert get_best_branch(proposal).startswith(b"DEF")
    assert set(proposal.proposers) == {"history"}


def test_recycling_proposes_top_token_that_was_never_output():
    worker = create_worker()
    record_output(worker, b"xyzabcdefg")
    proposal = propose_after(worker, b"c")
    assert get_best_branch(proposal).startswith(b"de")
    assert proposal.proposers[proposal.draft_token_ids.index(ord("D"))] == "recycling"


def test_recycling_uses_rows_after_rejected_token():
    worker = create_worker()
    sequence = ScriptedSequence(worker, b"0123abcdef 012")
    assert get_best_branch(sequence.commit_and_propose(b"3", max_count=3)) == b"abc"
    proposal = sequence.commit_and_propose(b"x", (REJECTED, NOT_VERIFIED, NOT_VERIFIED), [b"x", b"P", b"Q", b""])
    assert get_best_branch(proposal).startswith(b"PQ")  # the predictions for the same positions
    assert get_best_branch(propose_after(worker, b"b")).startswith(b"Q")


def test_entry_keeps_tokens_with_highest_moving_averages():
    worker = create_worker()
    for top_token_id in b"EFGHIJKLMNOPQRST":
        sequence = ScriptedSequence(worker, b"<")
        sequence.commit_and_propose(b"a")
        sequence.commit_and_propose(b"z", top_texts=[[top_token_id]])
        sequence.close()
    proposal = propose_after(worker, b"a", max_count=100)
    nodes = zip(proposal.draft_token_ids, proposal.parent_indices, strict=True)
    assert bytes(token_id for token_id, parent_index in nodes if parent_index == ROOT_INDEX) == b"TSRQ"


def test_colliding_key_replaces_entry_without_reading_its_tokens(monkeypatch):
    for name in ("HISTORY_BYTES", "RECYCLING_BYTES"):
        monkeypatch.setattr(lookup, name, 64)  # one entry
    worker = create_worker()
    record_output(worker, b"abcdefghiX", cache_salt=1)
    record_output(worker, b"abcdefghiY", cache_salt=2)
    sequences = [ScriptedSequence(worker, b"<abcdefghi", cache_salt) for cache_salt in (1, 2)]
    first_token_ids = [sequence.commit_and_propose(b"", max_count=1).draft_token_ids for sequence in sequences]
    assert first_token_ids == [(), (ord("Y"),)]


def test_agreement_with_earlier_output_raises_probability_of_match():
    probs = []
    for earlier_output in (b"-abcd", b"-abcX"):
        worker = create_worker()
        record_output(worker, earlier_output)
        proposal = ScriptedSequence(worker, b"abcd ab").commit_and_propose(b"c")
        probs.append(proposal.acceptance_probs[proposal.draft_token_ids.index(ord("d"))])
    assert probs[0] > probs[1] + 0.3


@pytest.mark.parametrize(
    ("ngram_settings", "budget", "expected_proposers"),
    [
        ({}, {}, {"history", "recycling"}),
        ({}, {"seconds_per_token": 1e-5}, {"history"}),
        ({}, {"costs": (0.0, 0.45)}, {"history"}),
        ({"ngram_min_match": 2}, {}, {"history"}),
        ({"ngram_min_match": 9}, {}, set()),
    ],
)
def test_budget_and_minimum_match_limit_sources(ngram_settings, budget, expected_proposers):
    worker = create_worker(**ngram_settings)
    record_output(worker, b"abcdefghijk", **budget)
    proposals = [propose_after(worker, text) for text in (b"abcdefghi", b"b")]
    assert {name for proposal in proposals for name in proposal.proposers} - {"lookup"} == expected_proposers


def test_other_cache_salt_gets_no_tokens():
    worker = create_worker()
    record_output(worker, b"abcdefghijklmnop", cache_salt=1)
    assert propose_after(worker, b"abcdefghi", cache_salt=2).draft_token_ids == ()
    assert get_best_branch(propose_after(worker, b"abcdefghi", cache_salt=1)).startswith(b"jkl")


def test_thousands_of_cache_salts_leave_no_objects():
    worker = create_worker()
    block_counts = []
    for first_salt in (0, 1000):
        for cache_salt in range(first_salt, first_salt + 1000):
            record_output(worker, b"ab", cache_salt, max_count=1)
        gc.collect()
        block_counts.append(sys.getallocatedblocks())
    assert block_counts[1] - block_counts[0] < 500


@pytest.mark.parametrize("sampling_params", SAMPLING_PARAMS)
def test_repeated_request_has_same_tokens_and_fewer_steps_only_within_cache_salt(
    tiny_model, backend_factory, sampling_params
):
    target = backend_factory(tiny_model)
    expected_token_ids = get_token_ids(*run_requests(target, make_request(sampling_params)))
    step_counts = []
    with connect_draft_client(make_draft_handler(None), SLOW_TARGET_BUDGET) as propose:
        for sequence_id, cache_salt in enumerate([1, 2, 1]):
            request = make_request(sampling_params, sequence_id=sequence_id, cache_salt=cache_salt)
            (outputs,) = run_requests(target, request, propose=propose)
            assert get_token_ids(outputs) == expected_token_ids
            step_counts.append(len(outputs))
    assert 2 * step_counts[2] < min(step_counts[:2])
