"""Fitting the context and the KV cache into the available memory."""

from dataclasses import replace
from itertools import combinations_with_replacement, product

import pytest

from specd import ModelError, SettingError
from specd.config.settings import ModelSettings
from specd.daemon.planning.memory_budget import CacheCapacity, MemoryPool, MemoryUsage, fit_paged_cache
from specd.daemon.planning.plan import create_plan
from tests.support.models import edit_json

GB = 10**9
WORKER_USAGE = MemoryUsage(fixed_bytes=3_200_000_000, kv_bytes_per_token=200_000)
WINDOW_USAGE = MemoryUsage(GB, kv_bytes_per_token=120_000, window_bytes_per_token=100_000, window_tokens=1000)
ONLY_WINDOW_USAGE = replace(WINDOW_USAGE, kv_bytes_per_token=100_000)
HYBRID_USAGE = MemoryUsage(GB, kv_bytes_per_token=20_000, state_bytes_per_slot=50_000_000)
ONLY_STATE_USAGE = replace(HYBRID_USAGE, kv_bytes_per_token=0)
MODEL_MAX_CONTEXT = 8192
LONG_CONTEXT = 100_000
LLAMA_7B_CONFIG = {
    "hidden_size": 4096,
    "intermediate_size": 11_008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 32,
    "head_dim": 128,
}


def fit_cache(available_gb, usages=(WORKER_USAGE,), model_max_context=MODEL_MAX_CONTEXT, **settings):
    pool = MemoryPool("memory", int(available_gb * GB), usages=list(usages))
    return fit_paged_cache([pool], model_max_context, ModelSettings(**settings))


def test_default_capacity_shrinks_to_fit_memory():
    assert fit_cache(20) == CacheCapacity(max_context=8192, kv_cache_tokens=42_000, max_sequences=16, slot_count=48)
    assert fit_cache(4) == CacheCapacity(max_context=3600, kv_cache_tokens=3600, max_sequences=14, slot_count=42)
    assert fit_cache(4, kv_cache_tokens=640) == CacheCapacity(640, 640, max_sequences=2, slot_count=6)


@pytest.mark.parametrize(
    ("available_gb", "expected"),
    [
        (37, CacheCapacity(LONG_CONTEXT, kv_cache_tokens=660_000, max_sequences=16, slot_count=48)),
        (7, CacheCapacity(LONG_CONTEXT, kv_cache_tokens=LONG_CONTEXT, max_sequences=16, slot_count=34)),
        (2.2, CacheCapacity(max_context=39_000, kv_cache_tokens=39_000, max_sequences=1, slot_count=3)),
    ],
)
def test_sliding_window_slots_are_reduced_for_a_long_context(available_gb, expected):
    assert fit_cache(available_gb, [WINDOW_USAGE], LONG_CONTEXT) == expected


def test_slots_are_kept_if_fewer_would_not_lengthen_the_context():
    assert fit_cache(1.6, [WINDOW_USAGE], LONG_CONTEXT, max_context=4000).slot_count == 45
    usage = replace(WINDOW_USAGE, window_tokens=8192)
    assert fit_cache(1.6, [usage], LONG_CONTEXT) == CacheCapacity(4500, 4500, max_sequences=16, slot_count=48)


def test_recurrent_states_take_at_most_a_quarter_by_default():
    assert fit_cache(11, [HYBRID_USAGE]).slot_count == 48
    capacity = fit_cache(3, [HYBRID_USAGE])
    assert (capacity.max_sequences, capacity.slot_count) == (5, 10)
    assert fit_cache(3, [HYBRID_USAGE, replace(HYBRID_USAGE, fixed_bytes=0)]).slot_count == 5


def test_requested_capacity_takes_precedence_over_spare_slots():
    assert fit_cache(3, [HYBRID_USAGE], max_sequences=20).slot_count == 20
    assert fit_cache(3, [HYBRID_USAGE], LONG_CONTEXT, max_context=90_000).slot_count == 4


def test_requested_sequences_whose_states_exceed_memory_are_rejected():
    with pytest.raises(ModelError, match=r"need 4\.21 GB .* use a --max-sequences below 64"):
        fit_cache(3, [HYBRID_USAGE], max_sequences=64)
    with pytest.raises(SettingError, match="holds 5,000 tokens with --max-sequences 38"):
        fit_cache(3, [HYBRID_USAGE], max_sequences=38, max_context=8000)


@pytest.mark.parametrize("usage", [ONLY_WINDOW_USAGE, ONLY_STATE_USAGE])
def test_model_without_full_attention_gets_its_whole_context(usage):
    capacity = fit_cache(2, [usage], LONG_CONTEXT)
    assert capacity.max_context == LONG_CONTEXT
    assert capacity.max_sequences > 1


@pytest.mark.parametrize("settings", [{}, {"max_sequences": 3}, {"max_context": 2000}, {"kv_cache_tokens": 2000}])
def test_capacity_fits_memory_that_target_and_draft_share(settings):
    all_usages = [WINDOW_USAGE, HYBRID_USAGE, ONLY_WINDOW_USAGE, ONLY_STATE_USAGE]
    for usages, available_gb in product(combinations_with_replacement(all_usages, 2), (2.7, 5, 40)):
        capacity = fit_cache(available_gb, usages, LONG_CONTEXT, **settings)
        required_bytes = sum(
            usage.fixed_bytes + usage.get_cache_bytes(capacity.kv_cache_tokens, capacity.slot_count) for usage in usages
        )
        assert required_bytes <= available_gb * GB
        assert capacity.max_context <= capacity.kv_cache_tokens
        assert 1 <= capacity.max_sequences <= capacity.slot_count


@pytest.mark.parametrize("setting", ["max_context", "kv_cache_tokens"])
def test_requested_capacity_that_exceeds_memory_is_rejected(setting):
    with pytest.raises(SettingError, match="holds 4,000 tokens"):
        fit_cache(4, **{setting: 5000})


def test_weights_that_exceed_memory_are_rejected():
    with pytest.raises(ModelError, match=r"4\.00 GB is available"):
        fit_cache(4, [WORKER_USAGE] * 2)


def test_shorter_draft_context_does_not_limit_target(tiny_model, model_copy):
    edit_json(model_copy / "config.json", max_position_embeddings=64)
    plan = create_plan(ModelSettings(target=str(tiny_model), draft=str(model_copy), backend="cpu"))
    assert (plan.capacity.max_context, plan.target.max_context, plan.draft.max_context) == (512, 512, 64)


@pytest.mark.parametrize(
    ("available_gb", "expected_hint"),
    [(12, "--weights int12, with"), (9, "--weights int8, with"), (6, "--weights int4, with"), (3, "use a smaller")],
)
def test_oversized_model_error_names_quantization_that_fits(model_copy, monkeypatch, available_gb, expected_hint):
    edit_json(model_copy / "config.json", **LLAMA_7B_CONFIG)
    monkeypatch.setattr("specd.daemon.planning.cpu_policy.get_available_memory", lambda: available_gb * GB)
    with pytest.raises(ModelError, match=expected_hint):
        create_plan(ModelSettings(target=str(model_copy), backend="cpu", weights="original"))
