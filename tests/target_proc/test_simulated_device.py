"""Both workers' logic on a simulated GPU, in simulated time: the speed that the policy reaches, and the limits."""

from dataclasses import replace
from statistics import mean
from unittest.mock import Mock

import pytest
from msgspec import structs

from specd.draft_proc import tree
from specd.draft_proc.draft_worker import DraftWorker
from specd.draft_proc.proposers.base import ProposerContext
from specd.ipc.messages import CloseSequence, CommitTokens, DraftAddress, DraftRequest, OpenSequence, ProposerConfig
from specd.target_proc import draft_client
from specd.target_proc.cost_model import CostModel
from specd.target_proc.engine_core import EngineCore
from specd.target_proc.scheduler import Scheduler
from specd.worker.timed_backend import TimedBackend
from tests.standins.simulated_device import SimulatedBackend, SimulatedModel
from tests.support.scheduling import get_token_ids, make_chain_proposal, make_request, run_step

TARGET = SimulatedModel(pass_seconds=5.5e-3, seconds_per_token=12e-6)
DRAFT = SimulatedModel(is_draft=True, pass_seconds=0.45e-3)
ROUND_TRIP_SECONDS = 0.3e-3


class SimulatedClock:
    """Python takes no time."""

    def __init__(self):
        self.seconds = 0.0

    def get_time(self):
        return self.seconds

    def wait_until(self, end_time):
        self.seconds = max(self.seconds, end_time)


class DirectChannel:
    """The target's channel to a draft worker in the same thread."""

    def __init__(self, draft_model, slot_count, clock):
        self.requests = []
        self._clock = clock
        self._responses = []
        self._backend = draft_model and TimedBackend(SimulatedBackend(draft_model, slot_count, clock), clock.get_time)
        pass_seconds = self._backend.warm_pass_seconds if self._backend else 0.0
        context = ProposerContext(ProposerConfig(), self._backend, pass_seconds, clock=clock.get_time)
        self._worker = DraftWorker(replace(context, pipelined_backend=self._backend))

    def send(self, message):
        match message:
            case OpenSequence():
                self._worker.open_sequence(message)
            case CloseSequence():
                self._worker.close_sequence(message.sequence_id)
            case CommitTokens():
                self._worker.commit_tokens(message.verify_results)
            case DraftRequest():
                self.requests.append(message)
                self._clock.seconds += ROUND_TRIP_SECONDS
                response = self._worker.handle_draft_request(message)
                draft_passes = self._backend.drain_pass_timings() if self._backend else ()
                self._responses.append(structs.replace(response, draft_passes=draft_passes))
        self._worker.run_deferred_updates()

    def receive(self, timeout_seconds):
        return self._responses.pop() if self._responses else None


class Simulation:
    def __init__(self, monkeypatch, target_model, draft_model=None, sequence_count=1, max_draft_tokens=None):
        clock = SimulatedClock()
        backend = TimedBackend(SimulatedBackend(target_model, sequence_count, clock), clock.get_time)
        self.steps = []
        self.channel = DirectChannel(draft_model, sequence_count, clock)
        self._model = target_model
        self._sequence_count = sequence_count
        self._scheduler = Scheduler(backend, max_draft_tokens)
        cost_model = CostModel(backend.limits, backend.warm_pass_seconds, has_idle_cores=True)
        self._core = EngineCore(backend, self._scheduler, cost_model, self.steps.append, clock.get_time)
        monkeypatch.setattr(draft_client, "Channel", lambda endpoint: self.channel)
        self._core.draft_client = draft_client.DraftClient(DraftAddress("", 0), True, True, clock.get_time)

    def run_requests(self, max_tokens, prompt_length=20):
        """Check the output of each sequence, and return the speed-up of the first over plain decoding."""
        token_ids = self._model.generate_tokens(1, prompt_length + max_tokens)
        for index in range(self._sequence_count):
            prompt_token_ids = tuple(token_ids[:prompt_length])
            request = make_request(max_tokens=max_tokens, prompt_token_ids=prompt_token_ids, sequence_id=index)
            self._scheduler.add_request(structs.replace(request, cache_salt=index))
        while self._scheduler.sequences:
            self._core.step()
        self._core.report_last_step()
        outputs = [output for step in self.steps for output in step.outputs]
        for index in range(self._sequence_count):
            assert (
                get_token_ids(output for output in outputs if output.sequence_id == index) == token_ids[prompt_length:]
            )
        return (max_tokens - 1) * self._model.pass_seconds / (self.steps[-1].end_time - self.steps[0].end_time)


@pytest.mark.parametrize("draft_pass_seconds", [0.45e-3, 0.9e-3])
def test_chain_length_is_close_to_the_optimum(monkeypatch, draft_pass_seconds):
    def compute_speedup(length):
        step_seconds = TARGET.compute_latency(1 + length) + length * draft_pass_seconds + ROUND_TRIP_SECONDS
        return sum(DRAFT.acceptance_rate**depth for depth in range(1 + length)) * TARGET.pass_seconds / step_seconds

    simulation = Simulation(monkeypatch, TARGET, replace(DRAFT, pass_seconds=draft_pass_seconds))
    assert simulation.run_requests(600) > 0.93 * max(map(compute_speedup, range(16)))
    pass_count = mean(len(step.draft_passes) for step in simulation.steps)
    assert pass_count == pytest.approx(max(range(16), key=compute_speedup), abs=1.5)


@pytest.mark.parametrize("draft_model", [None, replace(DRAFT, acceptance_rate=0.01)])
def test_useless_drafts_cost_under_three_percent_and_leave_no_backlog(monkeypatch, draft_model):
    simulation = Simulation(monkeypatch, TARGET, draft_model)
    assert simulation.run_requests(800) > 0.97
    assert len(simulation.channel.requests) < 400
    assert max(len(request.verify_results[0].token_ids) for request in simulation.channel.requests) <= 2


def test_copy_fills_the_draft_without_a_python_object_for_each_token(monkeypatch):
    simulation = Simulation(monkeypatch, replace(TARGET, token_count=256), max_draft_tokens=31)
    node_class = Mock(wraps=tree.DraftNode)
    monkeypatch.setattr(tree, "DraftNode", node_class)
    simulation.run_requests(900, prompt_length=300)
    assert [step.target_pass.token_count for step in simulation.steps[5:25]] == [32] * 20
    assert 0 < node_class.call_count < 2 * len(simulation.steps)


@pytest.mark.parametrize(("sequence_count", "expected_token_count"), [(1, 256), (3, 512)])
def test_drafts_fill_the_limits_of_a_tree_and_of_the_logits(sequence_count, expected_token_count):
    backend = SimulatedBackend(SimulatedModel(), sequence_count)
    scheduler = Scheduler(backend, max_draft_tokens=1000)
    for index in range(sequence_count):
        scheduler.add_request(make_request(max_tokens=1000, sequence_id=index))
    run_step(scheduler, backend)
    proposals = tuple(make_chain_proposal(index, range(900)) for index in range(sequence_count))
    batch = scheduler.build_batch(scheduler.schedule(), proposals, costs=(0.0,) * 2000)
    assert sum(scheduled.span.num_logits for scheduled in batch) == expected_token_count


def test_top_tokens_are_kept_down_to_the_children_of_a_rejected_token():
    model = SimulatedModel()
    backend = SimulatedBackend(model)
    scheduler = Scheduler(backend, max_draft_tokens=8)
    scheduler.add_request(make_request())
    (output,) = run_step(scheduler, backend)
    proposal = make_chain_proposal(0, [model.get_successor(*output.token_ids), 7, 8, 9, 10])
    run_step(scheduler, backend, lambda scheduler_output: {0: proposal})
    assert [bool(top_tokens) for top_tokens in scheduler.sequences[0].top_tokens] == [True] * 4 + [False] * 2
