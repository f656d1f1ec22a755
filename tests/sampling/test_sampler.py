"""The sampler's distribution, filters and penalties, against the definitions in transformers."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from transformers import (
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from specd.backends.cpu.logits_scanner import CpuLogitsScanner
from specd.backends.logits_scanner import LogitsScanner
from specd.backends.noise import MAX_NOISE, compute_gumbel_noise
from specd.sampling.params import SamplingParams
from specd.sampling.penalties import Penalties
from specd.sampling.sampler import Sampler
from tests.support.noise import compute_noise

LOGITS = np.random.default_rng(0).normal(size=30).astype(np.float32)
SAMPLE_COUNT = 10_000


@pytest.fixture(scope="module", params=[LogitsScanner, CpuLogitsScanner])
def scanner(request):
    return request.param()


def sample_token(scanner, logits, sampling_params, position=0):
    return Sampler(sampling_params, range(position)).sample_token(make_logits_output(scanner, logits), 0)


def make_logits_output(scanner, logits):
    logits = np.asarray(logits, np.float32)
    return SimpleNamespace(get_logits=lambda row: logits, get_argmax=lambda row: int(logits.argmax()), scanner=scanner)


def compute_reference_probs(logits, temperature, top_k=0, top_p=1.0, min_p=0.0):
    scores = TemperatureLogitsWarper(temperature)(None, torch.tensor(logits[None], dtype=torch.float64))
    for warper in (TopKLogitsWarper(top_k or len(logits)), TopPLogitsWarper(top_p), MinPLogitsWarper(min_p)):
        scores = warper(None, scores)
    return scores.softmax(-1)[0].numpy()


def matches_distribution(counts, probs):
    """Return whether `counts` pass Pearson's chi-squared test against `probs`, at a significance level of 1e-4."""
    expected = probs[probs > 0] * counts.sum()
    statistic = ((counts[probs > 0] - expected) ** 2 / expected).sum()
    p_value = torch.special.gammaincc(torch.tensor((len(expected) - 1) / 2), torch.tensor(statistic / 2))
    return counts[probs == 0].sum() == 0 and p_value > 1e-4


@pytest.mark.parametrize("variable", ["seed", "position"])
@pytest.mark.parametrize(
    "filters", [{}, {"top_k": 5}, {"top_p": 0.7}, {"min_p": 0.2}, {"top_k": 12, "top_p": 0.9, "min_p": 0.1}]
)
def test_samples_follow_target_distribution(variable, filters):
    scanner = CpuLogitsScanner()
    samples = []
    for index in range(SAMPLE_COUNT):
        seed, position = (index, 3) if variable == "seed" else (3, index)
        samples.append(sample_token(scanner, LOGITS, SamplingParams(temperature=0.9, seed=seed, **filters), position))
    counts = np.bincount(samples, minlength=len(LOGITS))
    assert matches_distribution(counts, compute_reference_probs(LOGITS, 0.9, **filters))
    assert not matches_distribution(counts, compute_reference_probs(LOGITS, 1.5, **filters))


def test_adjacent_positions_are_independent():
    sampling_params = SamplingParams(temperature=1.0)
    scanner = CpuLogitsScanner()
    samples = np.array(
        [sample_token(scanner, [0, 0, 0, 0], sampling_params, position) for position in range(SAMPLE_COUNT)]
    )
    pair_counts = np.bincount(4 * samples[::2] + samples[1::2])
    assert matches_distribution(pair_counts, np.full(16, 1 / 16))


@given(st.integers(0, 999), st.floats(0.1, 3), st.integers(0, 600), st.floats(0.01, 0.999), st.floats(0, 0.99))
@example(seed=0, temperature=3.0, top_k=0, top_p=0.5, min_p=0)
@example(seed=0, temperature=3.0, top_k=300, top_p=0.9, min_p=0)
def test_sample_has_top_score_among_tokens_that_transformers_keeps(scanner, seed, temperature, top_k, top_p, min_p):
    logits = 3 * np.random.default_rng(seed).normal(size=500).astype(np.float32)
    is_kept = compute_reference_probs(logits, temperature, top_k, top_p, min_p) > 0
    sampling_params = SamplingParams(temperature, top_k, top_p, min_p, seed)
    for position in range(10):
        scores = np.where(is_kept, logits + temperature * compute_noise(seed, position, len(logits)), -np.inf)
        assert sample_token(scanner, logits, sampling_params, position) == scores.argmax()


@pytest.mark.parametrize(
    ("filters", "expected"),
    [
        ({}, [519, 1494, 852, 1099, 4174, 3360]),
        ({"top_p": 0.4}, [519, 1494, 852, 1099, 4605, 1062]),
        ({"top_k": 52, "top_p": 0.9}, [4889, 210, 2642, 1963, 4605, 4284]),
        ({"min_p": 0.5}, [519, 1494, 852, 1099, 1371, 1062]),
    ],
)
def test_seed_gives_same_tokens_as_earlier_releases(scanner, filters, expected):
    logits = np.arange(5001) * 7919 % 1000 / 100
    sampling_params = SamplingParams(temperature=0.8, seed=2**64 - 5, **filters)
    assert [sample_token(scanner, logits, sampling_params, position) for position in range(6)] == expected


@pytest.mark.parametrize("filters", [{"top_k": 70}, {"top_p": 0.695}])
def test_filter_that_ends_within_tie_keeps_lowest_token_ids(scanner, filters):
    sampling_params = SamplingParams(temperature=1.0, **filters)
    samples = {sample_token(scanner, np.zeros(100), sampling_params, position) for position in range(600)}
    assert samples == set(range(70))


def test_penalties_and_bias_follow_their_definitions():
    token_ids = [1, 2, 2, 3, 3, 3]
    sampling_params = SamplingParams(
        presence_penalty=0.5,
        frequency_penalty=0.25,
        repetition_penalty=1.3,
        logit_bias=((9, 7.0),),
        num_prompt_tokens=2,
    )
    penalized = RepetitionPenaltyLogitsProcessor(1.3)(torch.tensor([token_ids]), torch.tensor(LOGITS[None]))
    expected = penalized[0].numpy().copy()
    expected[[2, 3, 9]] += [-0.5 - 0.25, -0.5 - 3 * 0.25, 7]
    penalties = Penalties(sampling_params, len(LOGITS))
    penalties.update_counts(token_ids)
    assert penalties.apply_to_all(LOGITS) == pytest.approx(expected, abs=1e-6)


def test_prediction_matches_sample_when_argmax_is_banned(scanner):
    logits_output = make_logits_output(scanner, [30, 1, 2, 0])
    sampler = Sampler(SamplingParams(frequency_penalty=2, logit_bias=((0, -100.0),)), [])
    assert sampler.sample_token(logits_output, 0) == 2
    assert sampler.predict_top_tokens(logits_output, 0, draft_token_ids=[])[0][0] == 2
    assert sampler.predict_top_tokens(logits_output, 0, draft_token_ids=[2])[0][0] == 1


@pytest.mark.parametrize("filters", [{}, {"top_k": 20}, {"top_p": 0.5}, {"min_p": 0.3, "presence_penalty": 1.0}])
def test_prediction_from_same_logits_matches_sample(scanner, filters):
    logits_output = make_logits_output(scanner, np.random.default_rng(0).normal(size=3001))
    token_ids = []
    sampler = Sampler(SamplingParams(temperature=1.5, **filters), token_ids)
    for _ in range(20):
        predicted_ids, probs = zip(*sampler.predict_top_tokens(logits_output, 0, draft_token_ids=[]), strict=True)
        token_ids.append(sampler.sample_token(logits_output, 0))
        assert predicted_ids[0] == token_ids[-1]
        assert list(probs) == sorted(probs, reverse=True) and 0 < sum(probs) <= 1


def test_noise_is_bounded_for_extreme_bits():
    lowest, highest = compute_gumbel_noise(np.array([0, 2**64 - 1], np.uint64))
    assert -4 < lowest < highest < MAX_NOISE


@pytest.mark.parametrize(
    "sampling_params", [SamplingParams(), SamplingParams(1.0, top_k=1), SamplingParams(1.0, top_p=0.0)]
)
def test_tie_selects_lowest_token_id(scanner, sampling_params):
    assert {sample_token(scanner, [1, 5, 5, 5], sampling_params, position) for position in range(20)} == {1}


@given(st.floats(0, 100), st.integers(0, 9), st.floats(0, 1), st.floats(0, 1), st.integers(0, 2**64 - 1))
def test_valid_parameters_never_sample_masked_token(scanner, temperature, top_k, top_p, min_p, seed):
    assert sample_token(
        scanner, [-np.inf, 2, -np.inf, -30], SamplingParams(temperature, top_k, top_p, min_p, seed)
    ) in (1, 3)


@pytest.mark.parametrize("temperature", [1e-6, 0.7, 5])
def test_candidate_pruning_preserves_argmax_over_full_vocabulary(scanner, temperature):
    """The tail is outside the candidate margin, but so long that it is often sampled."""
    tail = np.random.default_rng(0).random(100_000) * temperature
    logits = np.array([12 * temperature, *tail], np.float32)
    sampled_ids = set()
    for seed in range(60):
        sampler = Sampler(SamplingParams(temperature=temperature, seed=seed), [1])
        token_id = sampler.sample_token(make_logits_output(scanner, logits), 0)
        noise = compute_noise(seed, 1, len(logits))
        assert token_id == (logits + temperature * noise).argmax()
        sampled_ids.add(token_id)
    assert 0 in sampled_ids
    assert len(sampled_ids) > 5
