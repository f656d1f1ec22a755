"""Drives the target's scheduler and model runner on a real backend, with proposals that the test supplies."""

from specd.backends.protocol import ROOT_INDEX, BackendLimits
from specd.ipc.messages import AddRequest, Proposal
from specd.sampling.grammar_matcher import GrammarMatcher
from specd.sampling.params import SamplingParams
from specd.target_proc.model_runner import ModelRunner
from specd.target_proc.scheduler import Scheduler
from tests.support.models import make_random_tokens

PROMPT_TOKEN_IDS = tuple(make_random_tokens(20))
ZERO_COSTS = (0.0,) * 65
SIMULATED_LIMITS = BackendLimits(
    slot_count=16,
    max_context=4096,
    kv_cache_tokens=4096,
    page_size=64,
    max_batched_tokens=192,
    memory_bound_tokens=12,
    vocab_size=100,
    default_max_draft_tokens=47,
    max_span_tokens=192,
)
SAMPLING_PARAMS = [
    SamplingParams(),
    SamplingParams(temperature=0.9, top_k=40, top_p=0.95, seed=7),
    SamplingParams(
        presence_penalty=0.5,
        frequency_penalty=1.5,
        repetition_penalty=1.2,
        logit_bias=((4, 2.0),),
        num_prompt_tokens=len(PROMPT_TOKEN_IDS),
    ),
]


def make_request(
    sampling_params=SAMPLING_PARAMS[0],
    max_tokens=60,
    eos_token_ids=(),
    prompt_token_ids=PROMPT_TOKEN_IDS,
    sequence_id=0,
    **fields,
):
    return AddRequest(
        sequence_id, prompt_token_ids, sampling_params, max_tokens, eos_token_ids, speculation=True, **fields
    )


def propose_nothing(scheduler_output):
    return {}


def run_requests(backend, *requests, propose=propose_nothing, taps_states=False):
    """Run `requests` concurrently to completion, and return the list of outputs of each.

    `propose` is called with the SchedulerOutput of each step, and returns proposals by sequence id.
    """
    scheduler = Scheduler(backend, max_draft_tokens=8)
    outputs_by_id = {request.sequence_id: [] for request in requests}
    for request in requests:
        scheduler.add_request(request, _create_grammar_matcher(request))
    while scheduler.sequences:
        for output in run_step(scheduler, backend, propose, taps_states):
            outputs_by_id[output.sequence_id].append(output)
    return list(outputs_by_id.values())


def run_step(scheduler, backend, propose=propose_nothing, taps_states=False):
    """Run one step and return its outputs. Costs are zero, so every draft token within the limits is verified."""
    scheduler_output = scheduler.schedule()
    proposals = tuple(propose(scheduler_output).values())
    batch = scheduler.build_batch(scheduler_output, proposals, ZERO_COSTS)
    logits_output = backend.forward([scheduled.span for scheduled in batch])
    outputs = ModelRunner(backend, taps_states).verify_batch(batch, logits_output)
    scheduler.update(batch, outputs)
    return outputs


def get_token_ids(outputs):
    return [token_id for output in outputs for token_id in output.token_ids]


def make_chain_proposal(sequence_id, draft_token_ids):
    parent_indices = tuple(range(ROOT_INDEX, len(draft_token_ids) - 1))
    return Proposal(sequence_id, tuple(draft_token_ids), parent_indices, (1.0,) * len(draft_token_ids))


def make_oracle_proposer(*expected_token_ids):
    """Return a `propose` that drafts all the rest of `expected_token_ids[sequence_id]`, ignoring max_draft_tokens."""

    def propose(scheduler_output):
        proposals = {}
        for sequence in scheduler_output.sequences:
            remaining_token_ids = expected_token_ids[sequence.sequence_id][sequence.num_output_tokens :]
            proposals[sequence.sequence_id] = make_chain_proposal(sequence.sequence_id, remaining_token_ids)
        return proposals

    return propose


def _create_grammar_matcher(request):
    if not request.grammar:
        return None
    token_ids = request.prompt_token_ids + request.output_token_ids
    return GrammarMatcher(request.grammar, len(request.prompt_token_ids), token_ids)
