"""On the torch backend, a model with a recurrent state runs without speculation, and gives transformers' output."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_leaves

from specd import ModelError
from specd.backends.protocol import Span
from specd.backends.torch.support import estimate_torch_memory
from specd.checkpoint.files import Checkpoint
from specd.config.settings import ModelSettings
from specd.daemon.planning.plan import create_plan
from specd.target_proc.scheduler import Scheduler
from tests.support.accelerators import GPU_MARKS
from tests.support.command import run_command
from tests.support.models import (
    compute_logits,
    compute_reference_logits,
    generate_reference_tokens,
    make_model,
    make_random_tokens,
)
from tests.support.scheduling import get_token_ids, make_oracle_proposer, make_request, run_requests, run_step
from tests.support.serving import start_daemon

BASE_CONFIG = {"hidden_size": 64, "num_attention_heads": 8, "num_key_value_heads": 2, "pad_token_id": 0}
NO_ATTENTION_CONFIG = {"num_key_value_heads": ..., "head_dim": ...}
DELTA_NET_CONFIG = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
}
MAMBA2_CONFIG = {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 32, "mamba_chunk_size": 16}
EXPERTS_CONFIG = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
FAMILY_CONFIGS = {
    "qwen3_5_text": DELTA_NET_CONFIG,
    "qwen3_next": DELTA_NET_CONFIG | EXPERTS_CONFIG,
    "mamba": NO_ATTENTION_CONFIG,  # a call with several tokens ignores the cached state
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 4},  # the same
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "falcon_h1": MAMBA2_CONFIG | {"mamba_d_ssm": 128},
    "granitemoehybrid": MAMBA2_CONFIG | {"layer_types": ["mamba", "attention"], "num_local_experts": 4},
    "bamba": MAMBA2_CONFIG | {"attn_layer_indices": [1]},  # without position_ids, each call starts at position 0
    "rwkv": NO_ATTENTION_CONFIG,  # its state is a list of tensors
}
DEVICES = ["cpu", pytest.param("cuda", marks=GPU_MARKS)]
MAX_TOKENS = 10
NOTICE = "runs without speculative decoding: it is a lfm2 model, whose recurrent state"


@pytest.fixture(scope="module")
def get_model(tmp_path_factory):
    """A function that returns the directory of a family's model, which the tests share and must not modify."""

    @cache
    def get_directory(family, dtype=torch.float32):
        return make_model(tmp_path_factory.mktemp(family), family, dtype, **BASE_CONFIG | FAMILY_CONFIGS[family])

    return get_directory


def make_requests(prompts, max_tokens=MAX_TOKENS):
    return [
        make_request(prompt_token_ids=tuple(prompt), max_tokens=max_tokens, sequence_id=sequence_id)
        for sequence_id, prompt in enumerate(prompts)
    ]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", FAMILY_CONFIGS)
def test_concurrent_requests_with_chunked_prefill_match_transformers(family, device, get_model, backend_factory):
    model_directory = get_model(family)
    backend = backend_factory(model_directory, backend="torch", slot_count=3, device=device)
    backend.limits = replace(backend.limits, max_span_tokens=7)
    prompts = [make_random_tokens(length, seed=length) for length in (1, 5, 30)]
    expected_outputs = [generate_reference_tokens(model_directory, prompt, MAX_TOKENS) for prompt in prompts]

    outputs_by_request = run_requests(backend, *make_requests(prompts), propose=make_oracle_proposer(*expected_outputs))

    assert [get_token_ids(outputs) for outputs in outputs_by_request] == expected_outputs
    assert not any(output.num_draft_tokens for outputs in outputs_by_request for output in outputs)
    # Greedy tokens can hide a lost state.
    logits = compute_logits(backend, prompts[-1], chunk_size=7)
    np.testing.assert_allclose(logits, compute_reference_logits(model_directory, prompts[-1]), atol=1e-3)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("family", "is_slower"), [("mamba", True), ("qwen3_5_text", False)])
def test_ignored_state_is_detected_in_bfloat16(family, is_slower, device, get_model, backend_factory, caplog):
    backend_factory(get_model(family, torch.bfloat16), backend="torch", device=device)
    assert ("prefills one token at a time" in caplog.text) == is_slower


def test_preempted_requests_match_transformers(get_model, backend_factory):
    """Each request starts in one page and ends in two, and the KV cache has three."""
    model_directory = get_model("qwen3_5_text")
    backend = backend_factory(model_directory, backend="torch", slot_count=4, max_context=128, kv_cache_tokens=192)
    prompts = [make_random_tokens(60, seed) for seed in range(2)]
    scheduler = Scheduler(backend, max_draft_tokens=None)
    for request in make_requests(prompts):
        scheduler.add_request(request)
    token_ids = [[], []]
    admitted_counts = []

    while scheduler.sequences:
        for output in run_step(scheduler, backend):
            token_ids[output.sequence_id] += output.token_ids
        admitted_counts.append((len(scheduler.admitted), len(scheduler.sequences)))
        assert backend.can_allocate([])

    assert admitted_counts.index((2, 2)) < admitted_counts.index((1, 2))
    assert token_ids == [generate_reference_tokens(model_directory, prompt, MAX_TOKENS) for prompt in prompts]


@pytest.mark.parametrize("family", ["qwen3_5_text", "mamba"])
def test_follow_up_turn_extends_cached_sequence(family, get_model, backend_factory):
    model_directory = get_model(family)
    backend = backend_factory(model_directory, backend="torch", slot_count=4)
    scheduler = Scheduler(backend, max_draft_tokens=None)

    def run_turn(prompt):
        """Return the prompt with its output, and the number of cached tokens."""
        scheduler.add_request(*make_requests([prompt]))
        outputs = []
        while scheduler.sequences:
            outputs += run_step(scheduler, backend)
        assert get_token_ids(outputs) == generate_reference_tokens(model_directory, prompt, MAX_TOKENS)
        return prompt + get_token_ids(outputs), outputs[0].num_cached_tokens

    conversation, _ = run_turn(make_random_tokens(20))
    _, diverging_cached_count = run_turn([*conversation[:25], 8, 9])
    _, follow_up_cached_count = run_turn([*conversation, 5, 6, 7])

    assert diverging_cached_count == 0
    assert follow_up_cached_count == len(conversation) - 1


def test_copied_prefix_is_independent_of_its_source(get_model, backend_factory):
    model_directory = get_model("qwen3_5_text")
    backend = backend_factory(model_directory, backend="torch", slot_count=2)
    backend.forward([Span(0, 0, [5, 6, 7])])
    backend.copy_prefix(0, 1, 3)

    output = backend.forward([Span(0, 3, [8]), Span(1, 3, [9])])

    for row, token_id in enumerate([8, 9]):
        expected = compute_reference_logits(model_directory, [5, 6, 7, token_id])[-1]
        np.testing.assert_allclose(output.get_logits(row), expected, atol=1e-3)


@pytest.mark.parametrize("family", ["qwen3_5_text", "mamba", "falcon_h1"])
def test_memory_estimate_bounds_recurrent_state(family, get_model, backend_factory):
    backend = backend_factory(get_model(family), backend="torch")
    backend.forward([Span(0, 0, [5, 6])])
    layers = [layer for layer in backend._slots[0].hf_cache.layers if hasattr(layer, "recurrent_states")]
    state_bytes = sum(tensor.nbytes for tensor in tree_leaves([[x.conv_states, x.recurrent_states] for x in layers]))

    estimate = estimate_torch_memory(Checkpoint(family, get_model(family)), "original", 1)

    assert state_bytes <= estimate.state_bytes_per_slot <= 2 * state_bytes


def test_hybrid_family_with_only_attention_layers_keeps_speculation(tmp_path, backend_factory):
    model_directory = make_model(tmp_path, "lfm2", layer_types=["full_attention"] * 2, **BASE_CONFIG)
    assert create_plan(ModelSettings(target=str(model_directory), backend="torch")).draft_placement
    assert backend_factory(model_directory, backend="torch").limits.supports_rollback


def test_plan_has_no_draft_and_names_each_ignored_setting(get_model):
    settings = ModelSettings(target=str(get_model("lfm2")), backend="torch")

    plan = create_plan(replace(settings, draft="./never-opened", draft_weights="bf16", max_draft_tokens=3))

    assert plan.draft is None
    assert plan.draft_placement is None
    assert NOTICE in plan.warnings[0]
    assert [warning.split()[0] for warning in plan.warnings[1:]] == ["--draft", "--draft-weights", "--max-draft-tokens"]
    assert create_plan(settings).warnings == plan.warnings[:1]
    assert create_plan(replace(settings, draft="none")).warnings == []


def test_recurrent_draft_is_rejected_by_name(tiny_model, get_model):
    with pytest.raises(ModelError, match="cannot be the draft model: it is a mamba model, whose recurrent state"):
        create_plan(ModelSettings(target=str(tiny_model), draft=str(get_model("mamba")), backend="torch"))


def test_model_that_keeps_state_in_its_modules_is_rejected(tmp_path):
    make_model(tmp_path, "recurrent_gemma", num_hidden_layers=3, **BASE_CONFIG)
    with pytest.raises(ModelError, match="recurrent_gemma model, whose recurrent state all sequences would share"):
        create_plan(ModelSettings(target=str(tmp_path), backend="torch"))


def test_daemon_and_its_clients_report_that_there_is_no_speculation(get_model):
    model_arguments = ["--target", get_model("lfm2"), "--draft", "lookup", "--backend", "torch"]
    with start_daemon(*model_arguments) as daemon:
        socket_arguments = ["--socket", daemon.socket_path]
        result = run_command("generate", *socket_arguments, *model_arguments, "--max-tokens", 4, "fox")

        assert NOTICE in daemon.read_log()
        assert NOTICE in result.stderr
        assert NOTICE in run_command("status", *socket_arguments).stdout
        assert daemon.client.status()["totals"]["requests"] == 1


@pytest.mark.parametrize("family", ["lfm2", "mamba"])  # the latter computes one token at a time after the first chunk
def test_prompt_logprobs_match_transformers(get_model, backend_factory, family):
    backend = backend_factory(get_model(family), backend="torch")
    prompt = make_random_tokens(backend.limits.max_logits_rows + 6)
    logits = compute_reference_logits(get_model(family), prompt)[:-1]
    expected = logits[range(len(logits)), prompt[1:]] - np.logaddexp.reduce(logits, axis=1)
    request = make_request(prompt_token_ids=tuple(prompt), max_tokens=0, prompt_top_logprob_count=0)
    ((output,),) = run_requests(backend, request)
    np.testing.assert_allclose([entry.logprob for entry in output.prompt_logprobs], expected, atol=0.01)
