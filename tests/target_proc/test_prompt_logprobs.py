"""Prompt log-probabilities are computed in bounded chunks, and once for a prefix that prompts share."""

from dataclasses import replace

import pytest

from specd.target_proc import prompt_logprobs
from specd.target_proc.scheduler import Scheduler
from tests.support.models import make_random_tokens
from tests.support.scheduling import get_token_ids, make_request, propose_nothing, run_requests, run_step
from tests.target_proc.test_prefix_caching import run_sequentially

EXAMPLES = tuple(make_random_tokens(200))
QUESTIONS = [tuple(make_random_tokens(30, seed)) for seed in (1, 2)]
CHOICES = [(5, 6, 7), (8, 9), (10,), (11, 12, 13, 14)]
PROMPTS = [EXAMPLES + question + choice for question in QUESTIONS for choice in CHOICES]


def make_scoring_request(prompt, sequence_id=0, top_count=1, max_tokens=1, **fields):
    return make_request(
        prompt_token_ids=prompt,
        max_tokens=max_tokens,
        sequence_id=sequence_id,
        prompt_top_logprob_count=top_count,
        **fields,
    )


def record_passes(backend):
    """Return a list to which the spans of each further forward pass of `backend` are appended."""
    passes = []
    forward = backend.forward
    backend.forward = lambda spans: passes.append(spans) or forward(spans)
    return passes


@pytest.fixture(params=["granite", "qwen3_5_text"])  # full attention, and recurrent layers
def backend(request, get_family_model, backend_factory):
    return backend_factory(get_family_model(request.param), thread_count=1, slot_count=16, kv_cache_tokens=4096)


@pytest.mark.parametrize("is_concurrent", [False, True])
def test_choices_of_few_shot_questions_compute_only_their_new_tokens(backend, is_concurrent):
    requests = [make_scoring_request(prompt, index, max_tokens=index % 2) for index, prompt in enumerate(PROMPTS)]
    expected = [run_requests(backend, request)[0][0].prompt_logprobs for request in requests]
    passes = record_passes(backend)

    if is_concurrent:
        outputs_by_request = run_requests(backend, *requests)
    else:
        outputs_by_request = run_sequentially(backend, requests, propose_nothing)

    assert [output.prompt_logprobs for (output,) in outputs_by_request] == expected
    # A prompt also recomputes the last token that it shares, whose logits give the first new logprob.
    min_token_count = len(EXAMPLES) + sum(len(question) + sum(map(len, CHOICES)) for question in QUESTIONS) + 7
    # A recurrent state is kept at a divergence only once a second prompt has shown where that is.
    snapshot_token_count = len(EXAMPLES) if backend.limits.needs_snapshots and not is_concurrent else 0
    token_count = sum(len(span.token_ids) for spans in passes for span in spans)
    assert token_count <= min_token_count + snapshot_token_count + backend.limits.memory_bound_tokens
    if is_concurrent:
        assert len(passes) <= 5


def test_prompt_logprobs_equal_those_of_the_same_tokens_as_output(backend):
    (outputs,) = run_requests(backend, make_request(prompt_token_ids=EXAMPLES, max_tokens=20, top_logprob_count=5))
    ((output,),) = run_requests(backend, make_scoring_request((*EXAMPLES, *get_token_ids(outputs)), top_count=5))
    assert output.prompt_logprobs[-20:] == tuple(entry for output in outputs for entry in output.logprobs)


@pytest.mark.parametrize("fields", [{"cache_salt": 1}, {"top_count": 2}, {"top_count": None}])
def test_logprobs_are_reused_only_with_the_same_salt_and_top_count(tiny_model, backend_factory, fields):
    requests = [make_scoring_request(EXAMPLES, **fields), *[make_scoring_request(EXAMPLES)] * 2]
    _, (first,), (second,) = run_sequentially(backend_factory(tiny_model), requests, propose_nothing)
    assert (first.num_cached_tokens, second.num_cached_tokens) == (0, len(EXAMPLES) - 2)
    assert first.prompt_logprobs == second.prompt_logprobs


@pytest.mark.parametrize(("name", "limit"), [("MAX_CACHED_PROMPTS", 2), ("MAX_CACHED_LOGPROBS", 150)])
def test_cache_evicts_the_oldest_prompt(tiny_model, backend_factory, monkeypatch, name, limit):
    monkeypatch.setattr(prompt_logprobs, name, limit)
    requests = [make_scoring_request(tuple(make_random_tokens(30, seed))) for seed in (1, 2, 3, 2, 1)]
    outputs_by_request = run_sequentially(backend_factory(tiny_model, slot_count=8), requests, propose_nothing)
    assert [output.num_cached_tokens for (output,) in outputs_by_request] == [0, 0, 0, 28, 0]


def test_forward_pass_has_no_more_prompt_logits_than_the_backend_allows(tiny_model, backend_factory):
    backend = backend_factory(tiny_model)
    backend.limits = replace(backend.limits, max_logits_rows=32)
    passes = record_passes(backend)
    requests = [make_scoring_request(tuple(make_random_tokens(100, seed)), seed, client_id=seed) for seed in (1, 2)]
    run_requests(backend, *requests)
    assert max(sum(span.num_logits for span in spans) for spans in passes) == 32


def test_request_that_the_daemon_preempts_resumes_its_logprobs(backend):
    ((expected,),) = run_requests(backend, make_scoring_request(PROMPTS[0]))
    scheduler = Scheduler(backend, max_draft_tokens=8)
    scheduler.add_request(make_scoring_request(PROMPTS[0]))
    assert not run_step(scheduler, backend)
    scheduler.remove_sequence(0)
    scheduler.add_request(make_scoring_request(PROMPTS[0], sequence_id=1))
    (output,) = run_step(scheduler, backend)
    assert output.prompt_logprobs == expected.prompt_logprobs
    assert output.num_cached_tokens >= backend.limits.max_batched_tokens - 1
