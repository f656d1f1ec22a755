"""A real daemon gives the same output for each layer type: with and without drafts, and across a target crash."""

import pytest

from tests.support.forced_drafting import create_forced_drafting_env
from tests.support.serving import start_daemon

REQUEST = {"max_tokens": 100, "temperature": 0.8, "seed": 7}


@pytest.mark.parametrize("family", ["qwen3_5_moe", "gemma4_text", "gpt_oss"])
def test_drafts_and_a_target_crash_preserve_the_output_without_torch(get_family_model, hooks, family):
    hooks.add_source("sys.modules['torch'] = sys.modules['transformers'] = None")
    model = get_family_model(family)
    with start_daemon("--target", model, "--draft", model, env=create_forced_drafting_env(hooks.directory)) as daemon:
        with hooks.stall_target():
            stream = daemon.client.stream("the fox", **REQUEST)
            chunks = [next(iter(stream))]
            hooks.wait_until_stalled()
            daemon.get_worker("target").kill()
        chunks += stream
        plain = daemon.client.generate("the fox", speculation=False, **REQUEST)
        drafted = daemon.client.generate("the fox", **REQUEST)
        restart_count = daemon.client.status()["workers"]["target"]["restarts"]

    assert [token_id for chunk in chunks for token_id in chunk.token_ids] == list(plain.token_ids)
    assert drafted.token_ids == plain.token_ids
    assert drafted.stats.accepted > 50
    assert restart_count == 1
