"""Drives a draft worker directly, without a target."""

import itertools

from specd.draft_proc.draft_worker import DraftWorker
from specd.draft_proc.proposers.base import ProposerContext
from specd.ipc.messages import DraftRequest, OpenSequence, ProposerConfig, VerifyResult
from specd.sampling.params import SamplingParams
from specd.worker.draft_budget import DraftBudget
from tests.support.scheduling import ZERO_COSTS

_sequence_ids = itertools.count()


class ScriptedSequence:
    """A sequence in `worker`, whose target is the test. Token ids are bytes."""

    def __init__(self, worker, prompt, cache_salt=0, references=()):
        self._worker = worker
        self._sequence_id = next(_sequence_ids)
        self._position = len(prompt)
        worker.open_sequence(OpenSequence(self._sequence_id, tuple(prompt), SamplingParams(), cache_salt, references))

    def commit_and_propose(self, text, mask=(), top_texts=(), costs=ZERO_COSTS, seconds_per_token=1.0, max_count=8):
        """Commit `text` and return the next proposal. `top_texts` has the top tokens of each row of the last pass."""
        top_tokens = tuple([(token_id, 0.9 / 10**rank) for rank, token_id in enumerate(top)] for top in top_texts)
        result = VerifyResult(self._sequence_id, self._position, tuple(text), mask, max_count, 100, top_tokens)
        self._position += len(text)
        request = DraftRequest(0, 0, (result,), True, costs, seconds_per_token, 1.0, 1.0)
        (proposal,) = self._worker.handle_draft_request(request).proposals
        self._worker.run_deferred_updates()
        return proposal

    def close(self):
        self._worker.close_sequence(self._sequence_id)


def create_worker(**ngram_settings):
    return DraftWorker(ProposerContext(ProposerConfig(**ngram_settings)))


def propose_chain(prompt_token_ids, output_token_ids, max_draft_tokens, context=None, **open_fields):
    """Return the proposal of a new worker, by default without a draft model, once `output_token_ids` are committed."""
    worker = DraftWorker(context or ProposerContext(ProposerConfig()))
    sampling_params = SamplingParams(num_prompt_tokens=len(prompt_token_ids))
    worker.open_sequence(OpenSequence(0, tuple(prompt_token_ids), sampling_params, cache_salt=0, **open_fields))
    verify_result = VerifyResult(
        sequence_id=0,
        position=len(prompt_token_ids),
        token_ids=tuple(output_token_ids),
        acceptance_mask=(),
        max_draft_tokens=max_draft_tokens,
        num_remaining_tokens=100,
    )
    request = DraftRequest(
        step_id=0,
        epoch=0,
        verify_results=(verify_result,),
        supports_trees=False,
        costs=ZERO_COSTS,
        seconds_per_token=1.0,
        pass_seconds=1.0,
        time_limit_seconds=1.0,
    )
    (proposal,) = worker.handle_draft_request(request).proposals
    return proposal


def make_linear_budget(token_cost, max_draft_tokens, seconds_per_token, pass_seconds=10):
    costs = tuple(token_cost * count for count in range(max_draft_tokens + 1))
    return DraftBudget(costs, seconds_per_token, pass_seconds)


def record_forward_passes(monkeypatch, backend, get_record=lambda spans: spans):
    """Return a list to which each forward pass of `backend` appends `get_record(spans)`."""
    records = []
    forward = backend.forward

    def recording_forward(spans):
        records.append(get_record(spans))
        return forward(spans)

    monkeypatch.setattr(backend, "forward", recording_forward)
    return records
