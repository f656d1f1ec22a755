"""The cost model, on simulated machines whose optimal draft size is known."""

import random
from collections import Counter

import pytest

from specd.backends.protocol import ROOT_INDEX
from specd.ipc.messages import ForwardPassTiming, Proposal, StepOutput
from specd.target_proc.cost_model import CostModel
from specd.target_proc.draft_selection import select_drafts
from tests.support.scheduling import SIMULATED_LIMITS

MAX_DRAFT_TOKENS = SIMULATED_LIMITS.default_max_draft_tokens
SINGLE_TOKEN_SECONDS = 0.05


def compute_latency(token_count, knee):
    """Return the latency of a forward pass on a machine that is memory-bound up to `knee` tokens."""
    return SINGLE_TOKEN_SECONDS * max(1, token_count / knee)


def simulate_steps(cost_model, knee, acceptance_prob, sequence_count=1, step_count=300, stall_prob=0.02):
    """Return the token counts of the last third of the steps, on a machine whose speed drifts and sometimes stalls."""
    num_context_tokens = 100 * sequence_count
    # Seeded from the model's state, so that consecutive simulations differ.
    rng = random.Random(str(cost_model.get_draft_budget(sequence_count, num_context_tokens, 1)))
    chain = (1,) * MAX_DRAFT_TOKENS, tuple(range(ROOT_INDEX, MAX_DRAFT_TOKENS - 1))
    proposals = [Proposal(index, *chain, (acceptance_prob,) * MAX_DRAFT_TOKENS) for index in range(sequence_count)]
    max_draft_tokens = dict.fromkeys(range(sequence_count), MAX_DRAFT_TOKENS)
    drift = 1.0
    token_counts = []
    for _ in range(step_count):
        budget = cost_model.get_draft_budget(sequence_count, num_context_tokens, MAX_DRAFT_TOKENS * sequence_count)
        drafts = select_drafts(proposals, max_draft_tokens, budget.costs, SIMULATED_LIMITS)
        draft_sizes = [len(draft.token_ids) for draft in drafts.values()]
        num_output_tokens = sum(1 + sample_accepted_count(rng, size, acceptance_prob) for size in draft_sizes)
        token_count = sequence_count + sum(draft_sizes)
        drift = drift**0.95 * rng.lognormvariate(0, 0.03)
        seconds = compute_latency(token_count, knee) * drift * rng.lognormvariate(0, 0.05)
        if rng.random() < stall_prob:
            seconds *= rng.uniform(1.3, 4)
        cost_model.record_step(sequence_count, ForwardPassTiming(0, seconds, token_count), seconds, num_output_tokens)
        token_counts.append(token_count)
    return token_counts[-step_count // 3 :]


def sample_accepted_count(rng, draft_size, acceptance_prob):
    return next((index for index in range(draft_size) if rng.random() > acceptance_prob), draft_size)


def compute_efficiency(token_counts, knee, acceptance_prob, sequence_count=1):
    """Return the expected throughput of steps with `token_counts`, as a fraction of that of the best token count."""

    def compute_expected_output(token_count):
        depth, remainder = divmod(token_count, sequence_count)
        full_depth_output = sequence_count * sum(acceptance_prob**index for index in range(depth))
        return full_depth_output + remainder * acceptance_prob**depth

    feasible_counts = range(
        sequence_count, min(SIMULATED_LIMITS.max_batched_tokens, (MAX_DRAFT_TOKENS + 1) * sequence_count)
    )
    best_throughput = max(compute_expected_output(count) / compute_latency(count, knee) for count in feasible_counts)
    total_seconds = sum(compute_latency(count, knee) for count in token_counts)
    return sum(map(compute_expected_output, token_counts)) / total_seconds / best_throughput


@pytest.fixture
def cost_model():
    return CostModel(SIMULATED_LIMITS, SINGLE_TOKEN_SECONDS)


@pytest.mark.parametrize(
    ("knee", "acceptance_prob", "sequence_count"),
    [(12, 0.8, 1), (1, 0.7, 1), (4, 0.8, 1), (48, 0.95, 1), (12, 0.05, 1), (12, 0.7, 4), (12, 0.7, 16), (1, 0.5, 16)],
)
def test_draft_size_converges_to_optimum_despite_wrong_prior(cost_model, knee, acceptance_prob, sequence_count):
    token_counts = simulate_steps(cost_model, knee, acceptance_prob, sequence_count)
    assert compute_efficiency(token_counts, knee, acceptance_prob, sequence_count) > 0.9, Counter(token_counts)


def test_drafting_resumes_when_load_drops_or_tokens_become_cheap(cost_model):
    assert max(simulate_steps(cost_model, knee=12, acceptance_prob=0.5, sequence_count=16)) < 24
    token_counts = simulate_steps(cost_model, knee=12, acceptance_prob=0.8, step_count=30)
    assert compute_efficiency(token_counts, knee=12, acceptance_prob=0.8) > 0.85

    assert simulate_steps(cost_model, knee=1, acceptance_prob=0.5, step_count=600).count(1) > 150
    token_counts = simulate_steps(cost_model, knee=12, acceptance_prob=0.8, step_count=3000)
    assert compute_efficiency(token_counts, knee=12, acceptance_prob=0.8) > 0.9


@pytest.mark.parametrize("stall_prob", [0.15, 0.4])
def test_draft_size_stays_optimal_under_frequent_stalls(cost_model, stall_prob):
    token_counts = []
    for _ in range(12):
        token_counts += simulate_steps(cost_model, knee=12, acceptance_prob=0.8, step_count=60, stall_prob=stall_prob)
    assert compute_efficiency(token_counts, knee=12, acceptance_prob=0.8) > 0.95


def test_costs_adapt_within_few_steps_after_context_grows():
    def estimate_eight_token_seconds(num_context_tokens):
        """Return the estimated latency of 8 draft tokens, after four steps in which each token took 0.01 s."""
        cost_model = CostModel(SIMULATED_LIMITS, SINGLE_TOKEN_SECONDS)
        simulate_steps(cost_model, knee=12, acceptance_prob=0.8, stall_prob=0)
        for token_count in (12, 1, 9, 1):
            cost_model.get_draft_budget(1, num_context_tokens, MAX_DRAFT_TOKENS)
            seconds = SINGLE_TOKEN_SECONDS + 0.01 * token_count
            cost_model.record_step(1, ForwardPassTiming(0, seconds, token_count), seconds, 3)
        budget = cost_model.get_draft_budget(1, num_context_tokens, MAX_DRAFT_TOKENS)
        return budget.costs[min(8, len(budget.costs) - 1)] * budget.seconds_per_token

    assert abs(estimate_eight_token_seconds(8000) - 0.08) < abs(estimate_eight_token_seconds(100) - 0.08) / 2


@pytest.mark.parametrize(
    ("has_idle_cores", "uses_model", "wait_passes", "saved_passes", "expected_fraction"),
    [
        (False, False, 0.13, 0, 0.02 / 0.13),
        (False, False, 0.13, 0.2, 1),
        (False, False, 0.01, 0, 1),
        (False, True, 0.9, 0.4, 1),
        (True, False, 0.13, 0, 0.02 / 0.13),
        (True, True, 0.9, 0.4, 0.02 / 0.5),
        (True, True, 0.9, 1.2, 1),
    ],
)
def test_draft_is_requested_only_as_often_as_its_wait_is_repaid(
    has_idle_cores, uses_model, wait_passes, saved_passes, expected_fraction
):
    cost_model = CostModel(SIMULATED_LIMITS, SINGLE_TOKEN_SECONDS, has_idle_cores)
    timing = ForwardPassTiming(0, SINGLE_TOKEN_SECONDS, 1)
    step = StepOutput((), 0, wait_passes, wait_passes + 1, timing, (timing,) * uses_model, 1, 0, False)
    is_requested = []
    for _ in range(1000):
        budget = cost_model.get_draft_budget(1, 100, MAX_DRAFT_TOKENS)
        is_requested.append(len(budget.costs) > 1)
        if is_requested[-1]:
            cost_model.record_draft(step, budget, 1, 1 + saved_passes)
        cost_model.record_step(1, timing, SINGLE_TOKEN_SECONDS, 1)
    assert sum(is_requested[500:]) / 500 == pytest.approx(expected_fraction, abs=0.03)
