"""A stateful test of the scheduler and both workers' prefix caches, under any order of events."""

import functools
from contextlib import ExitStack, closing

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule, run_state_machine_as_test
from msgspec.structs import replace

from specd.backends.protocol import ROOT_INDEX, Span
from specd.draft_proc import lookup
from specd.ipc.messages import Proposal
from specd.target_proc.scheduler import Scheduler
from tests.support.draft_link import SLOW_TARGET_BUDGET, connect_draft_client, make_draft_handler
from tests.support.models import VOCAB_SIZE, load_backend, make_random_tokens
from tests.support.scheduling import SAMPLING_PARAMS, get_token_ids, make_request, run_requests, run_step

MAX_CONTEXT = 256
SLOT_COUNT = 4
SYSTEM_PROMPT = tuple(make_random_tokens(140))
EOS_TOKEN_IDS = (9, 10)
# For each draft token: how many nodes lie between it and its parent, and whether it is correct.
DRAFT_TREES = st.lists(st.tuples(st.integers(0, 8), st.booleans()), max_size=8)


class SimulatedDaemon(RuleBasedStateMachine):
    """Keeps the same state as the real daemon: each request, and its output so far."""

    def __init__(self, decode_alone, target_backends, draft_backend):
        super().__init__()
        self.decode_alone = decode_alone
        self.target_backends = target_backends
        self.draft_backend = draft_backend
        self.output_token_ids = {}  # by request
        self.running_requests = {}  # by sequence id
        self.preempted_ids = set()
        self.draft_connection = ExitStack()

    @initialize(data=st.data())
    def start_workers(self, data):
        self.target_backend = self.target_backends[data.draw(st.integers(0, len(self.target_backends) - 1))]
        self.restart_target()

    @rule(
        data=st.data(),
        suffix=st.lists(st.integers(5, 7), min_size=1, max_size=3),
        sampling_params=st.sampled_from(SAMPLING_PARAMS),
        max_tokens=st.integers(1, 30),
        cache_salt=st.integers(0, 1),
        background=st.booleans(),
        top_count=st.sampled_from([None, None, 1]),
    )
    def add_request(self, data, suffix, sampling_params, max_tokens, cache_salt, background, top_count):
        """Add a request whose prompt starts with any prefix of an earlier request's prompt and output."""
        earlier = data.draw(st.sampled_from([SYSTEM_PROMPT, *map(self.get_all_token_ids, self.output_token_ids)]))
        prefix_length = max(0, min(len(earlier), 200) - data.draw(st.integers(0, 140)))
        request = make_request(
            sampling_params,
            max_tokens,
            EOS_TOKEN_IDS,
            prompt_token_ids=(*earlier[:prefix_length], *suffix),
            sequence_id=len(self.output_token_ids),
            cache_salt=cache_salt,
            background=background,
            prompt_top_logprob_count=top_count,
        )
        self.output_token_ids[request] = []
        self.running_requests[request.sequence_id] = request
        self.scheduler.add_request(request)

    @precondition(lambda self: self.running_requests)
    @rule(data=st.data())
    def cancel_request(self, data):
        sequence_id = data.draw(st.sampled_from(list(self.running_requests)))
        del self.running_requests[sequence_id]
        self.scheduler.remove_sequence(sequence_id)

    @rule()
    def restart_target(self):
        reset_backend(self.target_backend)
        self.scheduler = Scheduler(self.target_backend, max_draft_tokens=8)
        for request in self.running_requests.values():
            output_token_ids = tuple(self.output_token_ids[request])
            top_count = None if output_token_ids else request.prompt_top_logprob_count
            self.scheduler.add_request(
                replace(request, output_token_ids=output_token_ids, prompt_top_logprob_count=top_count)
            )
        self.restart_draft(ahead_step_count=0)

    @rule(ahead_step_count=st.integers(0, 2))
    def restart_draft(self, ahead_step_count):
        self.draft_connection.close()
        reset_backend(self.draft_backend)
        handler = make_draft_handler(self.draft_backend, ahead_step_count)
        self.request_proposals = self.draft_connection.enter_context(connect_draft_client(handler, SLOW_TARGET_BUDGET))

    @precondition(lambda self: self.running_requests)
    @rule(trees=st.lists(st.none() | DRAFT_TREES, min_size=1, max_size=8))
    def run_steps(self, trees):
        """Run a step for each of `trees`. For None, the draft comes from the draft worker.

        Otherwise that worker misses the step, and later receives an acceptance mask for a draft that is not its own.
        """
        for tree in trees:
            if self.running_requests:
                self.run_checked_step(tree)

    def teardown(self):
        with self.draft_connection:
            while self.running_requests:
                self.run_checked_step(None)
        assert not self.scheduler.sequences

    def run_checked_step(self, tree):
        allocated_sequences = [sequence for sequence in self.scheduler.sequences if sequence.slot]
        initial_computed_count = None

        def propose(scheduler_output):
            nonlocal initial_computed_count
            initial_computed_count = self.count_computed_tokens()
            self.preempted_ids |= {sequence.sequence_id for sequence in allocated_sequences if not sequence.slot}
            if tree is None:
                return self.request_proposals(scheduler_output)
            return {sequence.sequence_id: self.make_proposal(sequence, tree) for sequence in scheduler_output.sequences}

        outputs = run_step(self.scheduler, self.target_backend, propose)
        assert outputs or self.count_computed_tokens() > initial_computed_count
        for output in outputs:
            self.check_output(output)

    def check_output(self, output):
        request = self.running_requests[output.sequence_id]
        expected = self.get_expected_token_ids(request)
        token_ids = self.output_token_ids[request]
        assert output.prompt_logprobs == (() if token_ids else self.get_expected_outputs(request)[0].prompt_logprobs)
        token_ids += output.token_ids
        assert output.token_ids
        assert token_ids == expected[: len(token_ids)]
        assert bool(output.finish_reason) == (token_ids == expected)
        assert output.num_cached_tokens <= self.get_max_cached_tokens(request)
        if output.finish_reason:
            del self.running_requests[output.sequence_id]

    def get_expected_token_ids(self, request):
        return get_token_ids(self.get_expected_outputs(request))

    def get_expected_outputs(self, request):
        return self.decode_alone(replace(request, sequence_id=0, cache_salt=0, background=False))

    def get_all_token_ids(self, request):
        return (*request.prompt_token_ids, *self.output_token_ids[request])

    def get_max_cached_tokens(self, request):
        """Return its longest common prefix with another request of its salt. After preemption it may reuse its own."""
        if request.sequence_id in self.preempted_ids:
            return MAX_CONTEXT
        others = [
            other for other in self.output_token_ids if other != request and other.cache_salt == request.cache_salt
        ]
        token_ids = self.get_all_token_ids(request)
        return max((count_common_prefix(token_ids, self.get_all_token_ids(other)) for other in others), default=0)

    def count_computed_tokens(self):
        return sum(sequence.slot.num_computed_tokens for sequence in self.scheduler.admitted if sequence.slot)

    def make_proposal(self, sequence, tree):
        expected = self.get_expected_token_ids(self.running_requests[sequence.sequence_id])
        next_token_ids = [*expected[sequence.num_output_tokens :], *[0] * len(tree)]
        depths = {ROOT_INDEX: 0}
        token_ids = []
        parent_indices = []
        for index, (parent_distance, is_correct) in enumerate(tree):
            parent_index = max(ROOT_INDEX, index - 1 - parent_distance)
            correct_id = next_token_ids[depths[parent_index]]
            token_ids.append(correct_id if is_correct else (correct_id + 1) % VOCAB_SIZE)
            parent_indices.append(parent_index)
            depths[index] = depths[parent_index] + 1
        return Proposal(sequence.sequence_id, tuple(token_ids), tuple(parent_indices), (1.0,) * len(tree))


def count_common_prefix(token_ids, other_token_ids):
    length = min(len(token_ids), len(other_token_ids))
    return next((index for index in range(length) if token_ids[index] != other_token_ids[index]), length)


def reset_backend(backend):
    """Free every slot, and assert that no page has leaked."""
    for slot in range(SLOT_COUNT):
        backend.free_slot(slot)
    token_ids = [0] * (backend.limits.kv_cache_tokens // SLOT_COUNT)
    assert backend.can_allocate([Span(slot, 0, token_ids) for slot in range(SLOT_COUNT)])


@pytest.mark.parametrize("family", ["granite", "gpt_oss", "qwen3_5_text"])  # full, sliding and recurrent layers
def test_any_order_of_arrivals_cancellations_drafts_and_restarts_preserves_output(
    get_family_model, monkeypatch, family
):
    for name in ("HISTORY_BYTES", "RECYCLING_BYTES"):  # each restart of the draft worker fills these tables with zeros
        monkeypatch.setattr(lookup, name, 1 << 18)
    with ExitStack() as stack:

        def create_backend(kv_cache_tokens):
            backend = load_backend(
                get_family_model(family),
                thread_count=1,
                slot_count=SLOT_COUNT,
                max_context=MAX_CONTEXT,
                kv_cache_tokens=kv_cache_tokens,
            )
            return stack.enter_context(closing(backend))

        reference_backend = create_backend(1024)
        target_backends = [create_backend(kv_cache_tokens) for kv_cache_tokens in (256, 512, 1024)]
        draft_backend = create_backend(512)
        decode_alone = functools.cache(lambda request: run_requests(reference_backend, request)[0])
        run_state_machine_as_test(
            lambda: SimulatedDaemon(decode_alone, target_backends, draft_backend),
            settings=settings(max_examples=15, stateful_step_count=30),
        )
