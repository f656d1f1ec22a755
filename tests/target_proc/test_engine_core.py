"""One step of the target, with an injected clock, cost model and draft client."""

import itertools
from unittest.mock import Mock

from specd.ipc.messages import DraftResponse, ForwardPassTiming
from specd.target_proc.engine_core import EngineCore
from specd.target_proc.scheduler import Scheduler
from specd.worker.draft_budget import DraftBudget
from specd.worker.timed_backend import TimedBackend
from tests.support.scheduling import (
    PROMPT_TOKEN_IDS,
    get_token_ids,
    make_chain_proposal,
    make_request,
    run_requests,
)


def test_step_verifies_draft_within_budget_and_records_only_decode_steps(tiny_model, backend_factory):
    backend = backend_factory(tiny_model)
    request = make_request(max_tokens=10)
    expected = get_token_ids(*run_requests(backend, request))
    clock = itertools.count().__next__
    timed_backend = TimedBackend(backend, clock)
    scheduler = Scheduler(timed_backend, max_draft_tokens=8)
    cost_model = Mock()
    cost_model.get_draft_budget.return_value = DraftBudget((0.0, 0.0, 0.0), seconds_per_token=1, pass_seconds=1)
    steps = []
    core = EngineCore(timed_backend, scheduler, cost_model, steps.append, clock)
    scheduler.add_request(request)

    core.step()
    prefill = steps.pop()
    assert get_token_ids(prefill.outputs) == expected[:1]
    cost_model.record_step.assert_not_called()

    core.draft_client = Mock(is_response_pending=False)
    core.draft_client.request_proposals.return_value = DraftResponse(1, 0, (make_chain_proposal(0, expected[1:]),))
    core.step()
    decode = steps.pop()
    assert get_token_ids(decode.outputs) == expected[1:4]
    assert (decode.proposal_count, decode.draft_overdue) == (1, False)
    start_time = decode.start_time
    assert (decode.draft_end_time, decode.end_time) == (start_time + 1, start_time + 4)
    assert decode.target_pass == ForwardPassTiming(start_time + 2, start_time + 3, token_count=3)
    cost_model.get_draft_budget.assert_called_with(
        sequence_count=1, num_context_tokens=len(PROMPT_TOKEN_IDS) + 1, max_draft_tokens=8
    )
    cost_model.record_step.assert_called_once_with(1, decode.target_pass, 4, 3)
