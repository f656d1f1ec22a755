"""No request of a benchmark profits from an earlier output for its prompt, or from another target's prefix cache."""

import json
from collections import defaultdict

import pytest

from specd.bench.openai_target import OpenAITarget
from specd.bench.prompts import parse_prompt_file
from specd.bench.runner import EXTERNAL, PLAIN, SPECULATIVE, TimedRequest, run_trials
from specd.bench.specd_target import SpecdTarget
from specd.cli.commands.bench import _get_exit_status
from tests.cli.in_process import invoke_command
from tests.support.forced_drafting import FORCED_DRAFTING_ENV
from tests.support.serving import start_daemon

# The first is also the warm-up prompt.
PROMPTS = parse_prompt_file("Say hello.\nthe fox\nthe fox\nthe dog", "prompts")


class RecordingTarget:
    def __init__(self, name, calls):
        self._name = name
        self._calls = calls

    def generate(self, prompt, cache_salt, max_tokens):
        self._calls.append((self._name, "generate", prompt.messages[0]["content"], cache_salt))
        return TimedRequest()

    def prefill(self, prompt, cache_salt):
        self._calls.append((self._name, "prefill", prompt.messages[0]["content"], cache_salt))
        return TimedRequest()


def record_calls(concurrency):
    """Return the (target name, method, prompt text, cache salt) of each request of a run."""
    calls = []
    targets = {name: RecordingTarget(name, calls) for name in (SPECULATIVE, PLAIN, EXTERNAL)}
    list(run_trials(PROMPTS, targets, max_tokens=50, concurrency=concurrency))
    return calls


@pytest.mark.parametrize("concurrency", [1, 4])
def test_only_distinct_prompts_of_one_target_and_run_share_a_salt(concurrency):
    texts_by_salt = defaultdict(list)
    for _, method, text, cache_salt in record_calls(concurrency) + record_calls(concurrency):
        if method == "generate":
            texts_by_salt[cache_salt].append(text)

    expected_for_each_target = [["Say hello."], ["Say hello.", "the dog", "the fox"], ["the fox"]]
    assert sorted(map(sorted, texts_by_salt.values())) == sorted(6 * expected_for_each_target)


def test_targets_rotate_and_only_concurrent_prompts_are_prefilled():
    assert {method for _, method, _, _ in record_calls(concurrency=1)} == {"generate"}

    calls = record_calls(concurrency=2)[3:]  # after the warm-up

    assert [method for _, method, _, _ in calls] == 6 * ["prefill", "prefill", "generate", "generate"]
    assert [name for name, *_ in calls[::4]] == [SPECULATIVE, PLAIN, EXTERNAL, PLAIN, EXTERNAL, SPECULATIVE]


def test_cache_salt_separates_prefix_caches(daemon):
    def count_cached_tokens(cache_salt):
        return daemon.client.generate("the fox " * 9, max_tokens=1, cache_salt=cache_salt).stats.cached_tokens

    count_cached_tokens(None)
    assert count_cached_tokens("first") == count_cached_tokens("second") == 0
    assert count_cached_tokens("first") > 0


def test_external_specd_server_accepts_cache_salt(daemon):
    target = OpenAITarget(daemon.url, model=None, request_fields={})
    target.prefill(PROMPTS[0], "external")
    assert target.accepts_cache_salt


def test_prefill_caches_prompt_and_reveals_no_output_token(daemon):
    target = SpecdTarget(daemon.client, {"temperature": 0})

    prefills = [target.prefill(PROMPTS[1], "prefill") for _ in range(4)]
    request = target.generate(PROMPTS[1], "prefill", max_tokens=3)

    assert request.stats.cached_tokens > 0
    assert all(prefill.stats.drafted for prefill in prefills)  # so the draft model has the prompt too
    assert any(prefill.token_ids[0] != request.token_ids[0] for prefill in prefills)


def test_repeated_prompts_and_runs_are_drafted_no_better(tiny_model, tmp_path):
    prompt_path = tmp_path / "prompts"
    prompt_path.write_text("the fox")
    sampling = {"temperature": 5, "seed": 1, "max_tokens": 60}  # lookup finds little in such an output

    with start_daemon("--target", tiny_model, "--draft", "lookup", env=FORCED_DRAFTING_ENV) as daemon:
        step_counts = [daemon.client.generate("the fox", **sampling).stats.rounds for _ in range(2)]
        flags = ["--socket", daemon.socket_path, "--temperature", 5, "--max-tokens", 60, "--json"]
        outputs = [invoke_command("bench", prompt_path, *flags, "--concurrency", count).stdout for count in (1, 1, 2)]

    for output in outputs:
        assert json.loads(output)["overall"]["tokens_a_round"] < 1.5
    assert step_counts[1] < step_counts[0] / 2  # under one salt, the repetition is drafted from history


@pytest.mark.parametrize(("backend", "expected_status"), [("cpu", 3), ("cuda", 3), ("torch", 0)])
def test_changed_output_fails_the_benchmark_on_a_batch_invariant_backend(backend, expected_status):
    report = {"settings": {"backend": backend}, "overall": {"prompts": 2, "identical": {"plain": 1}}}
    assert _get_exit_status([report]) == expected_status
