"""A draft model whose passes refer to the tokens that the previous pass selected on the device."""

from specd.sampling.params import SamplingParams
from tests.backends.cuda.test_model import SMALL_LLAMA, load_unchecked
from tests.support.cuda import CUDA_MARKS
from tests.support.draft_link import SLOW_TARGET_BUDGET, connect_draft_client, make_draft_handler
from tests.support.models import make_model
from tests.support.scheduling import make_request, run_requests

pytestmark = CUDA_MARKS


def test_draft_identical_to_target_is_accepted_when_greedy_and_when_sampled(tmp_path, monkeypatch):
    directory = make_model(tmp_path, distributions={"lm_head.weight": (0.0, 0.8)}, **SMALL_LLAMA)  # peaked logits
    target, draft = (load_unchecked(directory, slot_count=2) for _ in range(2))
    launch_forward = draft.launch_forward
    last_token_ids = []

    def record_and_launch(spans):
        last_token_ids.append([span.token_ids[-1] for span in spans])
        return launch_forward(spans)

    monkeypatch.setattr(draft, "launch_forward", record_and_launch)
    requests = [
        make_request(params, max_tokens=5, prompt_token_ids=(40, 41, 42), sequence_id=index)
        for index, params in enumerate([SamplingParams(), SamplingParams(temperature=5.0, top_k=40, seed=7)])
    ]
    with connect_draft_client(make_draft_handler(draft), SLOW_TARGET_BUDGET, supports_trees=False) as propose:
        outputs_by_request = run_requests(target, *requests, propose=propose)
    assert [[output.num_accepted_tokens for output in outputs] for outputs in outputs_by_request] == [[0, 3]] * 2
    assert [[token_id < 0 for token_id in token_ids] for token_ids in last_token_ids] == [[False] * 2] + [
        [True] * 2
    ] * 2
