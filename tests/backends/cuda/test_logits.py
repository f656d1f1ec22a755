"""The top tokens and log-probabilities of logits on the device, against the torch backend's."""

import numpy as np
import pytest
import torch

from specd.backends.cuda.capacity import get_bucket
from specd.backends.cuda.checks.comparison import make_rows
from specd.backends.cuda.logits.device_logits import DeviceLogits
from specd.backends.protocol import Span, Vocabulary
from specd.backends.torch_logits import TorchLogitsOutput, VocabularyMask
from tests.support.cuda import CUDA_MARKS

pytestmark = CUDA_MARKS


def run_kernels(device_logits, logits, list_queries=None):
    spans = [Span(0, 0, [0] * len(logits), num_logits=len(logits), list_queries=list_queries)]
    device_logits.begin_pass()
    device_logits.values[0, : len(logits)] = torch.tensor(np.array(logits), dtype=torch.float32)
    device_logits.launch_kernels(make_rows(get_bucket(len(logits)), len(logits)))
    return device_logits.enqueue_results(spans).wait()


def make_rows_with_ties(column_count):
    columns = np.arange(column_count)
    return np.array(
        [
            3 * np.random.default_rng(0).normal(size=column_count),
            -columns / 64 - 30,
            columns % 200 / 8,
            np.where(columns % 2, 0.0, -0.0),
            np.where(np.isin(columns, [9, 280]), -1.0, -np.inf),
        ],
        np.float32,
    )


@pytest.mark.parametrize(("column_count", "scale", "soft_cap"), [(301, 1.0, 0.0), (301, 0.5, 6.0), (9000, 1.0, 0.0)])
def test_top_tokens_and_logprobs_match_torch(column_count, scale, soft_cap):
    vocabulary = Vocabulary(column_count - 5, masked_token_ids=(0, 199))
    logits = make_rows_with_ties(column_count)[: 4 if soft_cap else 5]
    output = run_kernels(DeviceLogits(vocabulary, column_count, scale, soft_cap, max_rows=16), logits)
    expected_logits = soft_cap * np.tanh(logits * scale / soft_cap) if soft_cap else logits
    actual_logits = np.array([output.get_logits(row) for row in range(len(logits))])
    expected_logits[:, [0, 199]] = -np.inf
    np.testing.assert_allclose(actual_logits, expected_logits[:, :-5], atol=1e-5)

    reference = TorchLogitsOutput(torch.tensor(actual_logits), VocabularyMask(vocabulary, column_count))
    argmax_ids = [reference.get_argmax(row) for row in range(len(logits))]
    assert [output.get_argmax(row) for row in range(len(logits))] == argmax_ids
    for token_ids, top_count in [(argmax_ids, 4), (argmax_ids, 20), ([280, 199, 7, 150], 0)]:
        entries = output.compute_logprobs(0, token_ids, top_count)
        for entry, expected in zip(entries, reference.compute_logprobs(0, token_ids, top_count), strict=True):
            assert (entry.rank, entry.logprob) == (expected.rank, pytest.approx(expected.logprob, abs=1e-5))
            np.testing.assert_allclose(entry.top_logprobs, expected.top_logprobs, atol=1e-5)
    for row, expected in enumerate(reference.compute_logprobs(0, argmax_ids, 4)):
        expected_pairs = [(token_id, np.exp(logprob)) for token_id, logprob in expected.top_logprobs]
        np.testing.assert_allclose(output.get_top_tokens(row), expected_pairs, rtol=1e-5)


def test_logprob_has_same_bits_for_any_top_count():
    output = run_kernels(DeviceLogits(Vocabulary(301), 301, 1.0, 0.0, max_rows=16), make_rows_with_ties(301))
    token_id = output.get_top_tokens(0)[2][0]
    (short,), (long,) = (output.compute_logprobs(0, [token_id], top_count) for top_count in (3, 9))
    assert (short.logprob, short.rank, short.top_logprobs) == (long.logprob, long.rank, long.top_logprobs[:3])


def test_first_round_trip_fetches_logprobs_of_all_rows():
    logits = make_rows_with_ties(301)[:3]
    output = run_kernels(DeviceLogits(Vocabulary(301), 301, 1.0, 0.0, max_rows=16), logits)
    output.compute_logprobs(0, [17], 6)
    output.has_logits = False  # so that another round trip fails
    (entry,) = output.compute_logprobs(2, [199], 5)
    assert [token_id for token_id, _ in entry.top_logprobs] == [199, 198, 197, 196, 195]


def test_only_row_without_finite_maximum_is_rejected():
    logits = np.zeros((6, 301))
    logits[0, 0] = logits[1, 128:256] = logits[5, 7] = np.nan
    logits[2, 300] = np.inf
    logits[3] = -np.inf
    device_logits = DeviceLogits(Vocabulary(301, masked_token_ids=(7,)), 301, 1.0, 0.0, max_rows=16)
    output = run_kernels(device_logits, logits)
    for row in range(4):
        with pytest.raises(FloatingPointError):
            output.get_argmax(row)
    assert output.get_argmax(4) == output.get_argmax(5) == 0
    assert 0 <= device_logits.top_token_ids.min() <= device_logits.top_token_ids.max() < 301


def test_reduced_vocabulary_is_indexed_by_token_id():
    device_logits = DeviceLogits(Vocabulary(10, (4,)), 5, 1.0, 0.0, np.array([1, 4, 6, 9, 12]), max_rows=16)
    output = run_kernels(device_logits, [[1, 9, 3, 2, 9]])
    assert [token_id for token_id, _ in output.get_top_tokens(0)] == [6, 9, 1]
    assert device_logits.top_token_ids[0].tolist() == [6, 9, 1, 0]
    assert output.get_logits(0).tolist() == [{1: 1, 6: 3, 9: 2}.get(token_id, -np.inf) for token_id in range(10)]
