"""The contract of the Backend protocol, checked against transformers. Each backend is driven within its own limits."""

from contextlib import ExitStack
from functools import cache

import numpy as np
import pytest
import torch

from specd.backends.protocol import MIN_LOGPROB, NUM_TOP_TOKENS, ROOT_INDEX, GraphConfig, Span, Vocabulary
from specd.ipc.messages import Proposal
from specd.sampling.params import SamplingParams
from tests.standins.cuda_graphs import emulate_cuda
from tests.support.accelerators import GPU_MARKS, NEURON_LIBRARIES, make_neuron_param, use_neuron_in_process
from tests.support.cuda import CUDA_MARKS, skip_load_checks
from tests.support.draft_link import SLOW_TARGET_BUDGET, connect_draft_client, make_draft_handler
from tests.support.models import (
    VOCAB_SIZE,
    compute_reference_logits,
    generate_reference_tokens,
    load_backend,
    make_model,
    make_random_tokens,
)
from tests.support.other_tokenizers import load_directory_map, write_shuffled_model
from tests.support.scheduling import get_token_ids, make_oracle_proposer, make_request, run_requests

SLOT_COUNT = 5
MAX_CONTEXT = 384
MASKED_TOKEN_ID = 17
DRAFTED_OUTPUT_LENGTH = 12  # several steps, each of which takes several passes of the draft model
VOCABULARY = Vocabulary(VOCAB_SIZE, (MASKED_TOKEN_ID,))
SEQUENCES = [make_random_tokens(MAX_CONTEXT, seed) for seed in range(SLOT_COUNT)]
# The second value is the device, or on Neuron max_draft_tokens. With 3, a verify graph has fewer tokens than slots.
BACKEND_VARIANTS = [
    pytest.param("cpu", "cpu"),
    pytest.param("cuda", "cuda", marks=CUDA_MARKS),
    pytest.param("torch", "cpu"),
    pytest.param("torch", "emulated_cuda"),
    pytest.param("torch", "cuda", marks=GPU_MARKS),
    *(make_neuron_param(backend, count) for backend in NEURON_LIBRARIES for count in (0, 3, 5)),
]


def make_fixture_param(variant):
    """Return the two values of `variant` as one, since a fixture takes a single parameter."""
    return pytest.param(variant.values, marks=variant.marks, id="-".join(map(str, variant.values)))


@pytest.fixture(scope="module", params=map(make_fixture_param, BACKEND_VARIANTS))
def loaded_backend(request, float32_model, tmp_path_factory):
    """The backend, and the directory of its model."""
    name, variant = request.param
    directory = float32_model
    if name == "cuda" and not torch.cuda.is_available():  # the interpreter's time grows with the layers and heads
        sizes = {"num_hidden_layers": 1, "hidden_size": 64, "num_attention_heads": 4, "num_key_value_heads": 1}
        directory = make_model(tmp_path_factory.mktemp("one_layer"), dtype=torch.float32, **sizes)
    fields = {"backend": name, "slot_count": SLOT_COUNT, "max_context": MAX_CONTEXT, "vocabulary": VOCABULARY}
    with ExitStack() as stack:
        if name in NEURON_LIBRARIES:
            stack.enter_context(use_neuron_in_process(tmp_path_factory.mktemp("neuron")))
            fields["device"] = "neuron"
            fields["graph_config"] = GraphConfig(
                chip="inf2",
                tensor_parallel_size=2,
                max_draft_tokens=variant,
                greedy_only=False,
                context_buckets=(128, 384),
                token_buckets=(256, 512),
            )
        elif variant == "emulated_cuda":
            stack.enter_context(emulate_cuda())
        else:
            fields["device"] = variant
        with skip_load_checks():
            backend = load_backend(directory, **fields)
        stack.callback(backend.close)
        if name == "torch":
            assert backend.execution_mode.name == ("BATCHED" if variant == "cpu" else "CUDA_GRAPH")
        yield backend, directory


@pytest.fixture
def driver(loaded_backend):
    backend, directory = loaded_backend
    for slot in range(SLOT_COUNT):
        backend.free_slot(slot)
    return BackendDriver(backend, directory)


@cache
def get_expected_logits(model_directory, sequence_index):
    logits = compute_reference_logits(model_directory, SEQUENCES[sequence_index])
    logits[:, MASKED_TOKEN_ID] = -np.inf
    return logits


def assert_row_matches(logits_output, row, expected_logits):
    logits = logits_output.get_logits(row)
    np.testing.assert_allclose(logits, expected_logits, atol=0.02)
    assert logits_output.get_argmax(row) == logits.argmax()
    probs = np.exp(logits - logits.max())
    probs /= probs.sum()
    expected_top_tokens = [(token_id, probs[token_id]) for token_id in np.argsort(-logits)[:NUM_TOP_TOKENS]]
    np.testing.assert_allclose(logits_output.get_top_tokens(row), expected_top_tokens, rtol=1e-3)


class BackendDriver:
    """Runs ranges of SEQUENCES through a backend, and compares every row of logits with transformers."""

    def __init__(self, backend, model_directory):
        self.backend = backend
        self.limits = backend.limits
        self.model_directory = model_directory
        self.verify_length = min(backend.limits.max_span_tokens, 6)
        self.sequence_index_by_slot = list(range(SLOT_COUNT))

    def check_forward(self, *ranges, num_logits=None):
        """Run one forward pass. Each of `ranges` is (slot, start, num_tokens). By default all tokens get logits."""
        spans = []
        expected_rows = []
        for slot, start, num_tokens in ranges:
            sequence_index = self.sequence_index_by_slot[slot]
            end = start + num_tokens
            row_count = num_tokens if num_logits is None else num_logits
            spans.append(Span(slot, start, SEQUENCES[sequence_index][start:end], num_logits=row_count))
            expected_rows.extend(get_expected_logits(self.model_directory, sequence_index)[end - row_count : end])
        logits_output = self.backend.forward(spans)
        for row, expected_logits in enumerate(expected_rows):
            assert_row_matches(logits_output, row, expected_logits)

    def check_prefill(self, slot, num_tokens):
        chunk_size = num_tokens if self.limits.prefill_tokens_per_pass else self.limits.max_batched_tokens
        for start in range(0, num_tokens, chunk_size):
            is_last_chunk = start + chunk_size >= num_tokens
            self.check_forward((slot, start, min(chunk_size, num_tokens - start)), num_logits=int(is_last_chunk))

    def write_rejected_draft(self, slot, start):
        self.backend.forward([Span(slot, start, [9] * self.verify_length, num_logits=0)])


@pytest.mark.parametrize("length", [1, 2, 3, 40, 127, 128, 129, MAX_CONTEXT])
def test_prompt_of_any_length_prefills_and_decodes(driver, length):
    driver.check_prefill(2, length)
    if length < MAX_CONTEXT:
        driver.check_forward((2, length, 1))


def test_one_pass_returns_logits_for_several_tokens(driver):
    start = 10
    driver.check_prefill(0, start)
    for num_tokens in range(1, driver.verify_length + 1):
        driver.check_forward((0, start, num_tokens))
        start += num_tokens


def test_rolled_back_tokens_do_not_affect_logits(driver):
    driver.check_prefill(1, 20)
    for start in range(20, 26):
        driver.write_rejected_draft(1, start)
        driver.check_forward((1, start, 1))


def test_slot_is_reusable_for_shorter_sequence(driver):
    driver.check_prefill(0, 200)
    driver.backend.copy_prefix(0, 0, 0)
    driver.sequence_index_by_slot[0] = 1
    driver.check_prefill(0, 1)
    driver.check_forward((0, 1, driver.verify_length))


def test_cached_prefix_can_be_extended(driver):
    source_slot = 3
    slot = 0 if driver.limits.supports_prefix_copy else source_slot
    driver.check_prefill(source_slot, 90)
    driver.backend.copy_prefix(source_slot, slot, 70)
    driver.sequence_index_by_slot[slot] = source_slot
    driver.write_rejected_draft(slot, 70)
    driver.check_forward((slot, 70, driver.verify_length))
    if slot != source_slot:
        driver.check_forward((source_slot, 90, 1))


def test_ragged_batches_in_any_order_preserve_other_slots(driver):
    lengths = [130, 1, 300, 7, 64]  # by slot
    for slot, length in enumerate(lengths):
        driver.check_prefill(slot, length)
    for step_index, slots in enumerate([(4, 0), (3,), (2, 1, 0, 4, 3), (1, 2, 3, 4), (0, 1, 2, 3, 4)]):
        ranges = [(slot, lengths[slot], 1 + (slot + step_index) % driver.verify_length) for slot in slots]
        driver.check_forward(*ranges)
        for slot, _, num_tokens in ranges:
            lengths[slot] += num_tokens


def test_single_token_prompt_preserves_running_sequence(driver):
    driver.check_prefill(0, 30)
    driver.check_prefill(4, 1)
    driver.check_forward((0, 30, 1), (4, 1, 1))


@pytest.mark.parametrize("boundary", [128, 256])
def test_spans_cross_bucket_boundary(driver, boundary):
    driver.check_prefill(1, boundary - 8)
    for start in range(boundary - 8, boundary + 2):
        driver.check_forward((1, start, driver.verify_length))
        driver.check_forward((1, start, 1))


def test_last_position_is_usable_and_full_slot_can_be_idle(driver):
    verify_length = driver.verify_length
    driver.check_prefill(0, MAX_CONTEXT - verify_length)
    driver.check_prefill(1, 5)
    driver.check_forward((0, MAX_CONTEXT - verify_length, verify_length))
    driver.check_forward((0, MAX_CONTEXT - 1, 1), (1, 5, verify_length))
    driver.check_forward((1, 5, verify_length))
    driver.check_forward((0, MAX_CONTEXT - 1, 1))
    with pytest.raises(AssertionError):
        driver.backend.forward([Span(0, MAX_CONTEXT, [1])])


@cache
def get_unambiguous_greedy_tokens(model_directory, prompt, max_tokens):
    """Return the greedy output of transformers, truncated before its first near-tie."""
    token_ids = generate_reference_tokens(model_directory, list(prompt), max_tokens, suppress_tokens=[MASKED_TOKEN_ID])
    logits = compute_reference_logits(model_directory, [*prompt, *token_ids])[len(prompt) - 1 : -1]
    sorted_logits = np.sort(np.delete(logits, MASKED_TOKEN_ID, axis=1))
    near_tie_indices = np.flatnonzero(sorted_logits[:, -1] - sorted_logits[:, -2] < 0.01)
    return token_ids[: min(near_tie_indices, default=max_tokens)]


def test_scheduler_respects_limits_and_generates_greedy_tokens(driver):
    """There are more requests than slots, with shared prefixes, up to max_context, and some drafts are trees."""
    requests = []
    expected_outputs = []
    for sequence_id, length in enumerate([1, 2, 200, 370, 5, 204, 372, 300]):
        prompt = tuple(SEQUENCES[sequence_id % 2][:length])
        expected = get_unambiguous_greedy_tokens(driver.model_directory, prompt, min(24, MAX_CONTEXT - length))
        requests.append(make_request(prompt_token_ids=prompt, max_tokens=len(expected), sequence_id=sequence_id))
        expected_outputs.append(expected)
    propose_chains = make_oracle_proposer(*expected_outputs)

    def propose_chains_and_trees(scheduler_output):
        proposals = propose_chains(scheduler_output)
        for sequence in scheduler_output.sequences:
            if sequence.num_output_tokens % 3 == 0:
                sequence_id = sequence.sequence_id
                sibling_token_ids = (3, expected_outputs[sequence_id][sequence.num_output_tokens])
                proposals[sequence_id] = Proposal(sequence_id, sibling_token_ids, (ROOT_INDEX, ROOT_INDEX), (0.5, 0.5))
        return proposals

    outputs_by_request = run_requests(driver.backend, *requests, propose=propose_chains_and_trees)

    assert [get_token_ids(outputs) for outputs in outputs_by_request] == expected_outputs
    has_accepted_tokens = any(output.num_accepted_tokens for outputs in outputs_by_request for output in outputs)
    assert has_accepted_tokens == (driver.limits.max_span_tokens > 1)


def test_prompt_logprobs_match_transformers(driver):
    """The prompts take several chunks, share prefixes and wait for slots, and the first one needs no logprobs."""
    long_length = min(300, 12 * driver.limits.max_span_tokens)
    lengths = [long_length - 1, 1, 2, long_length, long_length - 3, long_length, 5]
    requests = [
        make_request(
            prompt_token_ids=tuple(SEQUENCES[0][:length]),
            max_tokens=1 - index % 2,
            sequence_id=index,
            prompt_top_logprob_count=6 if index else None,
        )
        for index, length in enumerate(lengths)
    ]
    logits = get_expected_logits(driver.model_directory, 0)
    expected = np.maximum(logits - np.logaddexp.reduce(logits, axis=1, keepdims=True), MIN_LOGPROB)

    outputs_by_request = run_requests(driver.backend, *requests)

    for request, (output,) in zip(requests[1:], outputs_by_request[1:], strict=True):
        assert len(output.token_ids) == request.max_tokens
        token_ids = request.prompt_token_ids[1:]
        for row, token_id, entry in zip(expected[: len(token_ids)], token_ids, output.prompt_logprobs, strict=True):
            assert entry.logprob == pytest.approx(row[token_id], abs=0.02)
            assert [logprob for _, logprob in entry.top_logprobs] == pytest.approx(-np.sort(-row)[:6], abs=0.02)


def test_drafts_are_translated_to_another_tokenizer(driver, backend_factory, tmp_path):
    target_directory, new_ids = write_shuffled_model(driver.model_directory, tmp_path / "target")
    target_backend = backend_factory(target_directory, slot_count=2)
    requests = [
        make_request(
            SamplingParams(num_prompt_tokens=len(prompt)),
            max_tokens=DRAFTED_OUTPUT_LENGTH,
            prompt_token_ids=tuple(new_ids[token_id] for token_id in prompt),
            sequence_id=index,
            draft_prompt_token_ids=tuple(prompt),
        )
        for index, prompt in enumerate([SEQUENCES[0][:150], SEQUENCES[1][:20]])
    ]
    vocabulary_map = load_directory_map(target_directory, driver.model_directory)

    handler = make_draft_handler(driver.backend, vocabulary_map=vocabulary_map)
    with connect_draft_client(handler, SLOW_TARGET_BUDGET) as propose:
        outputs_by_request = run_requests(target_backend, *requests, propose=propose)

    accepted_count = sum(output.num_accepted_tokens for outputs in outputs_by_request for output in outputs)
    assert accepted_count >= 0.5 * len(requests) * DRAFTED_OUTPUT_LENGTH


def test_drafts_from_same_model_are_accepted(driver, backend_factory):
    target_backend = backend_factory(driver.model_directory, slot_count=3, vocabulary=VOCABULARY)
    requests = [
        make_request(
            prompt_token_ids=tuple(SEQUENCES[index][:length]), max_tokens=DRAFTED_OUTPUT_LENGTH, sequence_id=index
        )
        for index, length in enumerate([1, 300, 20])
    ]

    with connect_draft_client(make_draft_handler(driver.backend), SLOW_TARGET_BUDGET) as propose:
        outputs_by_request = run_requests(target_backend, *requests, propose=propose)

    all_outputs = [output for outputs in outputs_by_request for output in outputs]
    assert all(len(outputs) > 2 for outputs in outputs_by_request)
    assert all(output.num_accepted_tokens for output in all_outputs if output.num_draft_tokens)
    assert sum(output.num_accepted_tokens for output in all_outputs) >= 0.5 * len(requests) * DRAFTED_OUTPUT_LENGTH
