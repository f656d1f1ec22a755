"""The output that the client library returns from a real daemon."""

import numpy as np
import torch

from tests.support.models import compute_reference_logits, train_tokenizer


def test_text_messages_raw_text_and_token_ids_give_the_same_output(daemon):
    rendered = "<|im_start|>user\nfox<|im_end|>\n<|im_start|>assistant\n"
    equivalent_prompts = [
        {"prompt": "fox"},
        {"messages": [{"role": "user", "content": "fox"}]},
        {"prompt": rendered, "raw": True},
        {"prompt": train_tokenizer().encode(rendered).ids},
    ]
    outputs = {tuple(daemon.client.generate(**fields, max_tokens=20).token_ids) for fields in equivalent_prompts}
    assert len(outputs) == 1


def test_stream_chunks_concatenate_to_the_result(daemon):
    stream = daemon.client.stream("the fox", max_tokens=50, temperature=0.8, logprobs=2)
    chunks = list(stream)
    assert "".join(chunk.text for chunk in chunks) == stream.result.text
    assert [token_id for chunk in chunks for token_id in chunk.token_ids] == stream.result.token_ids
    assert [entry for chunk in chunks for entry in chunk.logprobs] == stream.result.logprobs
    assert [chunk.finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["length"]


def test_accepted_draft_tokens_have_the_logprobs_of_the_target(daemon, tiny_model):
    prompt = [5, 6, 7, 8] * 5
    settings = {"max_tokens": 60, "logprobs": 3, "temperature": 0.7, "seed": 1, "logit_bias": {5: 100}}
    result = daemon.client.generate(prompt, **settings)
    assert result.stats.accepted > 0
    assert result.token_ids == [5] * 60
    assert result.logprobs == daemon.client.generate(prompt, **settings, speculation=False).logprobs

    logits = torch.tensor(compute_reference_logits(tiny_model, prompt + result.token_ids))
    expected = logits.log_softmax(-1)[len(prompt) - 1 : -1]
    top_logprobs = [[candidate.logprob for candidate in entry.top] for entry in result.logprobs]
    assert np.allclose([entry.logprob for entry in result.logprobs], expected[:, 5], atol=0.1)
    assert np.allclose(top_logprobs, expected.topk(3).values, atol=0.1)


def test_presence_penalty_reduces_repetition(daemon):
    plain = daemon.client.generate("go go", max_tokens=60, presence_penalty=0)
    penalized = daemon.client.generate("go go", max_tokens=60, presence_penalty=2)
    assert len(set(penalized.token_ids)) > len(set(plain.token_ids))


def test_ignore_eos_continues_after_eos(slow_daemon):
    stopped = slow_daemon.client.generate("Say hi.", max_tokens=200)
    continued = slow_daemon.client.generate("Say hi.", max_tokens=len(stopped.token_ids) + 3, ignore_eos=True)
    assert (stopped.finish_reason, continued.finish_reason) == ("stop", "length")
    assert continued.token_ids[:-3] == stopped.token_ids


def test_next_chat_turn_reuses_the_cached_prompt_and_output(slow_daemon):
    messages = [{"role": "user", "content": "Name three colours of the sea."}]
    first = slow_daemon.client.generate(messages=messages, max_tokens=30)
    messages += [{"role": "assistant", "content": first.text}, {"role": "user", "content": "Why?"}]
    second = slow_daemon.client.generate(messages=messages, max_tokens=1)
    assert second.stats.cached_tokens == first.prompt_tokens + len(first.token_ids) - 1
