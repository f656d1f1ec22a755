"""A real daemon with each kind of draft head: its acceptance rate, and its output."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.daemon.hooks import ProcessHooks
from tests.daemon.structured.helpers import PERSON_SCHEMA
from tests.support.forced_drafting import create_forced_drafting_env
from tests.support.serving import start_daemon
from tests.support.trained_heads import DEPTH, HEAD_CLASSES, OUTPUT_LENGTH, PROMPT_LENGTH

# While the file exists, each proposal is one chain of the head's most probable tokens.
CHAIN_HOOK = f"""
if "specd.draft_proc" in sys.orig_argv:
    from msgspec.structs import replace
    from specd.draft_proc.draft_worker import DraftWorker
    from specd.draft_proc.lookup import Lookup
    from specd.sampling.sampler import Sampler
    def open_sequence(self, lookup, message, original=Lookup.open_sequence):
        self._min_match_length = 10_000 if (directory / "chains").exists() else 1
        original(self, lookup, message)
    Lookup.open_sequence = open_sequence
    def predict_top_tokens(*args, original=Sampler.predict_top_tokens):
        return original(*args)[: 1 if (directory / "chains").exists() else None]
    Sampler.predict_top_tokens = predict_top_tokens
    def handle_draft_request(self, request, original=DraftWorker.handle_draft_request):
        if (directory / "chains").exists():
            results = [
                replace(result, max_draft_tokens=min(result.max_draft_tokens, {DEPTH}))
                for result in request.verify_results
            ]
            request = replace(request, verify_results=results, supports_trees=False)
        return original(self, request)
    DraftWorker.handle_draft_request = handle_draft_request
"""
SAMPLED_SETTINGS = {"temperature": 0.4, "top_p": 0.9, "presence_penalty": 0.3, "seed": 5}


@pytest.fixture(scope="module", params=HEAD_CLASSES)
def kind(request):
    return request.param


@pytest.fixture(scope="module")
def head(kind, get_trained_head):
    return get_trained_head(kind)


@pytest.fixture(scope="module")
def head_hooks(tmp_path_factory):
    hooks = ProcessHooks(tmp_path_factory.mktemp("hooks"))
    hooks.add_source(CHAIN_HOOK)
    hooks.limit_backoff(0)
    return hooks


@pytest.fixture(scope="module")
def head_daemon(kind, head, head_hooks):
    draft = "mtp" if kind == "mtp" else head.directory
    arguments = ["--target", head.target_directory, "--draft", draft, "--draft-weights", "original"]
    arguments += ["--max-draft-tokens", 8, "--draft-ahead", "on"]
    with start_daemon(*arguments, env=create_forced_drafting_env(head_hooks.directory)) as daemon:
        yield daemon


def stream_steps(daemon, prompt, **settings):
    """Return the token ids that each step added, and the result."""
    stream = daemon.client.stream(prompt, **{"max_tokens": OUTPUT_LENGTH, "temperature": 0} | settings)
    return [chunk.token_ids for chunk in stream if chunk.token_ids], stream.result


def compute_acceptance_rates(accepted_counts):
    """Return the fraction of the steps that accepted a token at each depth."""
    return [sum(count > depth for count in accepted_counts) / len(accepted_counts) for depth in range(DEPTH)]


def test_acceptance_rate_equals_offline_accuracy(head, head_daemon, head_hooks):
    """The second round of requests hits the prefix cache, so the target sends no states for most of their prompts."""
    with head_hooks.create_flag("chains"), ThreadPoolExecutor(len(head.prompts)) as executor:
        for is_cached in (False, True):
            runs = list(executor.map(lambda prompt: stream_steps(head_daemon, prompt), head.prompts))
            assert {result.stats.cached_tokens > 0 for _, result in runs} == {is_cached}
            token_ids = [prompt + result.token_ids for prompt, (_, result) in zip(head.prompts, runs, strict=True)]
            offline_counts = head.model.find_correct_predictions(torch.tensor(token_ids)).cumprod(-1).sum(-1).tolist()

            accepted_counts = []
            expected_counts = []
            for (steps, _), counts in zip(runs, offline_counts, strict=True):
                output_counts = itertools.accumulate(map(len, steps))
                for step, output_count in zip(steps[1:], output_counts, strict=False):
                    if output_count + DEPTH < OUTPUT_LENGTH:
                        accepted_counts.append(len(step) - 1)
                        expected_counts.append(counts[PROMPT_LENGTH + output_count - 1])
            expected_rates = compute_acceptance_rates(expected_counts)
            assert 0.1 < expected_rates[-1] < expected_rates[0] < 0.95
            assert compute_acceptance_rates(accepted_counts) == pytest.approx(expected_rates, abs=0.02)
            assert sum(map(int.__ne__, accepted_counts, expected_counts)) <= 0.03 * len(expected_counts)


def test_concurrent_outputs_equal_plain_decoding(kind, head, head_daemon):
    cases = [{}, SAMPLED_SETTINGS, {"json_schema": PERSON_SCHEMA}, {"json_schema": PERSON_SCHEMA} | SAMPLED_SETTINGS]
    items = [{"prompt": prompt, "temperature": 0} | case for prompt, case in zip(head.prompts, cases, strict=False)]
    results = head_daemon.client.generate_many(items, max_tokens=24, cache_salt="concurrent")
    expected_results = head_daemon.client.generate_many(items, max_tokens=24, speculation=False)
    assert [result.token_ids for result in results] == [result.token_ids for result in expected_results]
    assert all(kind in result.stats.drafts_by_proposer for result in results)


@pytest.mark.parametrize("role", ["draft", "target"])
def test_head_drafts_again_after_worker_crash(head, head_daemon, head_hooks, role):
    settings = {"max_tokens": OUTPUT_LENGTH, "temperature": 0}
    expected = head_daemon.client.generate(head.prompts[0], **settings, speculation=False)
    with head_hooks.create_flag("chains"):
        with head_hooks.stall_target():
            stream = head_daemon.client.stream(head.prompts[0], **settings, cache_salt=role)
            head_hooks.wait_until_stalled()
            head_daemon.get_worker(role).kill()
            head_daemon.wait_for_restart(role)
        later_chunks = list(stream)[-5:]
    assert stream.result.token_ids == expected.token_ids
    assert "accepted" in {piece.origin for chunk in later_chunks for piece in chunk.pieces}
