"""Sampling on the device, against the host sampler on the same logits."""

from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import triton
import triton.language as tl

from specd.backends import noise
from specd.backends.cuda.checks.comparison import KernelCheckError
from specd.backends.cuda.checks.logits import validate_logits
from specd.backends.cuda.device import get_device
from specd.backends.cuda.kernels.noise import estimate_gumbel_noise
from specd.backends.cuda.logits import device_logits as device_logits_module
from specd.backends.cuda.logits import queries
from specd.backends.cuda.logits.device_logits import DeviceLogits
from specd.backends.protocol import Vocabulary
from specd.backends.torch_logits import TorchLogitsOutput, VocabularyMask
from specd.draft_proc.translation.vocabulary_map import MappedLogitsOutput, VocabularyMap
from specd.errors import RequestError
from specd.sampling import host_selection
from specd.sampling.params import SamplingParams
from specd.sampling.sampler import Sampler
from tests.backends.cuda.test_logits import run_kernels
from tests.support.cuda import CUDA_MARKS
from tests.support.noise import compute_noise

pytestmark = CUDA_MARKS

IS_GPU = get_device().is_gpu
SMALL_SIZE = 301
LARGE_SIZE = 128_256 if IS_GPU else 9000  # several programs and tiles


@cache
def get_device_logits(vocab_size):
    return DeviceLogits(Vocabulary(vocab_size), vocab_size, 1.0, 0.0, max_rows=256 if IS_GPU else 64)


def make_host_output(logits):
    logits = torch.tensor(np.array(logits), dtype=torch.float32)
    return TorchLogitsOutput(logits, VocabularyMask(Vocabulary(logits.shape[1]), logits.shape[1]))


def make_case(seed, vocab_size):
    """Return logits, sampling parameters, the committed tokens, draft tokens and a mask, all drawn from `seed`."""
    rng = np.random.default_rng(seed)

    def choose(*options):
        return options[rng.integers(len(options))]

    logits = (choose(0.0, 0.3, 3.0, 3.0) * rng.normal(size=vocab_size) + choose(0, -20)).astype(np.float32)
    logits = choose(logits, logits, logits.round())
    frequent_ids = np.argsort(-logits)[:6]
    params = {"temperature": choose(0.0, 1e-9, 0.6, 1.0, 1.0, 2.5), "seed": int(rng.integers(2**63)) * 2}
    params |= {"top_k": choose(0, 0, 0, 1, 20, vocab_size // 2, 10**9), "min_p": choose(0.0, 0.0, 0.0, 0.1, 1.0)}
    params["top_p"] = choose(1.0, 0.93, 0.93, 0.41, 0.017, 0.0)
    if choose(True, False):
        params |= {"presence_penalty": choose(0.0, 1.5), "frequency_penalty": choose(0.3, -0.7)}
        params |= {"repetition_penalty": choose(1.0, 1.3), "logit_bias": ((vocab_size - 1, choose(4.0, -100.0)),)}
    params |= {"num_prompt_tokens": 600, "min_tokens": choose(0, 99), "stop_token_ids": (int(frequent_ids[0]),)}
    token_ids = [*rng.integers(vocab_size, size=600).tolist(), *rng.choice(frequent_ids, 3).tolist()]
    draft_token_ids = rng.choice(frequent_ids, rng.integers(4)).tolist()
    mask = choose(None, None, rng.random(vocab_size) < 0.5, np.arange(vocab_size) % 100 == 1)
    return logits, SamplingParams(**params), token_ids, draft_token_ids, mask


def sample_cases(cases):
    """Prefetch each case's token as the target does for a draft, then commit the draft and return the sample."""
    token_id_lists = [list(case[2]) for case in cases]
    samplers = [Sampler(case[1], token_ids) for case, token_ids in zip(cases, token_id_lists, strict=True)]
    output = run_kernels(
        get_device_logits(len(cases[0][0])),
        [case[0] for case in cases],
        lambda size: [sampler.make_query(size, *case[3:]) for sampler, case in zip(samplers, cases, strict=True)],
    )
    output.has_logits = False  # so that a second round trip fails
    results = []
    for row, (sampler, (*_, draft_token_ids, mask)) in enumerate(zip(samplers, cases, strict=True)):
        prediction = sampler.predict_top_tokens(output, row, draft_token_ids, mask)
        token_id_lists[row] += draft_token_ids
        results.append((sampler.sample_token(output, row, mask), prediction))
    return results


def sample_on_host(logits, params, token_ids, draft_token_ids, mask):
    return Sampler(params, token_ids + draft_token_ids).sample_token(make_host_output([logits]), 0, mask)


@pytest.mark.parametrize(("vocab_size", "count"), [(SMALL_SIZE, 50), (LARGE_SIZE, 14)])
def test_sample_and_prediction_match_host_sampler(vocab_size, count):
    cases = [make_case(seed, vocab_size) for seed in range(256 if IS_GPU else count)]
    results = sample_cases(cases)
    top_token_ids = get_device_logits(vocab_size).top_token_ids.tolist()
    for row, (case, (token_id, prediction)) in enumerate(zip(cases, results, strict=True)):
        predicted_ids, probs = map(list, zip(*prediction, strict=True))
        assert token_id == predicted_ids[0] == sample_on_host(*case), row
        assert probs == sorted(probs, reverse=True) and sum(probs) < 1.00001
        assert top_token_ids[row][: len(predicted_ids)] == predicted_ids


def test_result_has_same_bits_in_any_row_and_launch(monkeypatch):
    cases = [make_case(seed, SMALL_SIZE) for seed in range(60, 66)]
    expected = sample_cases(cases)
    launcher = get_device_logits(SMALL_SIZE)._launcher
    monkeypatch.setattr(launcher, "_capacity", 2)
    assert sample_cases(cases[:2:-1]) == expected[:2:-1]
    monkeypatch.setattr(launcher, "_capacity", 16)
    monkeypatch.setattr(launcher, "_max_bytes", 6000)
    assert sample_cases(cases) == expected


def test_prediction_is_close_to_that_of_host(monkeypatch):
    monkeypatch.setattr(host_selection, "PREDICTION_MARGIN", 100)  # the device ignores no improbable token
    logits = 3 * np.random.default_rng(0).normal(size=LARGE_SIZE)
    params = SamplingParams(temperature=0.8, seed=4, frequency_penalty=1.0)
    draft_token_ids = [int(logits.argmax())] * 2
    ((_, prediction),) = sample_cases([(logits, params, [5], draft_token_ids, None)])
    expected = Sampler(params, [5]).predict_top_tokens(make_host_output([logits]), 0, draft_token_ids)
    np.testing.assert_allclose(prediction, expected, atol=0.05)


@pytest.mark.parametrize("margin", [1e-8, -1e-8])
def test_scores_that_tie_in_float32_are_ranked_as_on_host(margin):
    noises = compute_noise(0, 0, 20_000)
    order = np.argsort(noises)
    first_id, second_id = order[np.diff(noises[order]).argmin() :][:2]
    logits = np.full(len(noises), -np.inf, np.float32)
    logits[[first_id, second_id]] = noises[second_id] - noises[first_id] + margin, 0.0
    ((token_id, _),) = sample_cases([(logits, SamplingParams(temperature=1.0), [], [], None)])
    assert token_id == (first_id if margin > 0 else second_id)


@pytest.mark.parametrize("top_p", [1.0, 0.5])
def test_mask_that_was_not_prefetched_gives_host_token(top_p):
    logits = np.random.default_rng(0).normal(size=(1, SMALL_SIZE))
    sampler = Sampler(SamplingParams(temperature=1.0, top_p=top_p), [])
    output = run_kernels(get_device_logits(SMALL_SIZE), logits, lambda size: [sampler.make_query(size, ())])
    for remainder in range(3):
        mask = np.arange(SMALL_SIZE) % 3 != remainder
        assert sampler.sample_token(output, 0, mask) == sampler.sample_token(make_host_output(logits), 0, mask)


def test_ban_yields_to_mask_and_bad_row_fails_alone():
    logits = np.zeros((2, SMALL_SIZE))
    logits[1, 200] = np.nan
    sampler = Sampler(SamplingParams(1.0, top_k=5, top_p=0.5, min_tokens=1, stop_token_ids=(7,)), [])
    mask = np.arange(SMALL_SIZE) == 7
    output = run_kernels(
        get_device_logits(SMALL_SIZE),
        logits,
        lambda size: [sampler.make_query(size, (), mask), sampler.make_query(size, ())],
    )
    assert sampler.sample_token(output, 0, mask) == 7
    with pytest.raises(RequestError, match="no token that it allows"):
        sampler.sample_token(output, 0, np.zeros(SMALL_SIZE, bool))
    with pytest.raises(FloatingPointError):
        sampler.sample_token(output, 1)


def test_reduced_and_mapped_vocabularies_use_ids_of_target():
    """The head's columns are every other id, and the other tokenizer numbers the target's tokens in reverse."""
    token_bytes = [b"%d" % token_id for token_id in range(200)]
    target = SimpleNamespace(token_bytes=token_bytes, token_ids={data: index for index, data in enumerate(token_bytes)})
    vocabulary_map = VocabularyMap(target, SimpleNamespace(token_bytes=token_bytes[::-1]))
    device_logits = DeviceLogits(Vocabulary(200), 100, 1.0, 0.0, np.arange(0, 200, 2), max_rows=16)
    output = run_kernels(device_logits, np.random.default_rng(0).normal(size=(1, 100)))
    mask = np.arange(200) % 3 > 0
    for seed, view in enumerate([output, MappedLogitsOutput(output, vocabulary_map)] * 2):
        params = SamplingParams(1.0, seed=seed, logit_bias=tuple((token_id, 4.0) for token_id in range(20)))
        expected_id = Sampler(params, []).sample_token(make_host_output([view.get_logits(0)]), 0, mask)
        assert Sampler(params, []).sample_token(view, 0, mask) == expected_id


@triton.jit
def estimate_noise_kernel(random_bits, outputs, COUNT: tl.constexpr):
    indices = tl.arange(0, COUNT)
    tl.store(outputs + indices, estimate_gumbel_noise(tl.load(random_bits + indices).to(tl.uint64, bitcast=True)))


def test_float32_noise_is_close_for_extreme_bits():
    low_bits = np.random.default_rng(0).integers(2**64, size=512, dtype=np.uint64) >> (
        np.arange(512, dtype=np.uint64) % 64
    )
    random_bits = np.concatenate([low_bits, ~low_bits])
    outputs = torch.empty(1024, device=get_device().torch_device)
    estimate_noise_kernel[(1,)](torch.from_numpy(random_bits.view(np.int64)).to(outputs.device), outputs, 1024)
    np.testing.assert_allclose(outputs.cpu(), noise.compute_gumbel_noise(random_bits), atol=2e-5, rtol=0)


@pytest.mark.parametrize("subject", ["sampling", "top tokens", "log-probabilities"])
def test_check_rejects_wrong_kernel(monkeypatch, subject):
    def find_wrong_tokens(rows, buffers, *arguments, original=device_logits_module.find_top_tokens):
        original(rows, buffers, *arguments)
        if subject == "top tokens":
            buffers.results[0, 1] += 1
        else:
            buffers.results[0] = buffers.results[0].where(buffers.results[0] >= 0, 0)  # only a logprob is negative

    if subject == "sampling":
        validate_logits(get_device_logits(SMALL_SIZE))
        pack = queries._pack_distribution
        monkeypatch.setattr(queries, "_pack_distribution", lambda fields, size: pack(fields._replace(top_p=1), size))
    else:
        monkeypatch.setattr(device_logits_module, "find_top_tokens", find_wrong_tokens)
    with pytest.raises(KernelCheckError, match=subject):
        validate_logits(get_device_logits(SMALL_SIZE))
