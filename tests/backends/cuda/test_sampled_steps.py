"""The target and a draft model sample on the device, through the scheduler and the draft worker."""

from contextlib import closing

import pytest
from msgspec.structs import replace

from specd.backends.cuda.heads import backend as head_backend
from specd.backends.cuda.logits.output import DeviceLogitsOutput
from specd.backends.logits_scanner import LogitsScanner
from specd.sampling.grammar_matcher import compile_grammar_async
from specd.sampling.params import GrammarSpec
from specd.sampling.sampler import Sampler
from tests.backends.cuda.test_model import SMALL_LLAMA, load_unchecked
from tests.backends.cuda.test_sampling import make_host_output
from tests.support.cuda import CUDA_MARKS
from tests.support.draft_link import SLOW_TARGET_BUDGET, connect_draft_client, make_draft_handler
from tests.support.heads import load_head
from tests.support.models import load_backend, make_model
from tests.support.other_tokenizers import load_directory_map, write_shuffled_model
from tests.support.scheduling import SAMPLING_PARAMS, get_token_ids, make_request, run_requests

pytestmark = CUDA_MARKS

PROMPT_TOKEN_IDS = (40, 41, 42)
SAMPLED = replace(SAMPLING_PARAMS[1], num_prompt_tokens=3)
PENALIZED = replace(SAMPLING_PARAMS[2], num_prompt_tokens=3, logit_bias=((50, 9.0), (51, 8.0), (52, 7.0)))


@pytest.mark.parametrize("has_other_tokenizer", [False, True])
def test_speculation_gives_host_tokens_and_only_grammar_takes_round_trips(tmp_path, monkeypatch, has_other_tokenizer):
    directory = draft_directory = make_model(tmp_path / "target", **SMALL_LLAMA)
    vocabulary_map, fields = None, {"max_tokens": 4, "prompt_token_ids": PROMPT_TOKEN_IDS}
    if has_other_tokenizer:
        draft_directory, new_ids = write_shuffled_model(directory, tmp_path / "draft")
        vocabulary_map = load_directory_map(directory, draft_directory)
        fields["draft_prompt_token_ids"] = tuple(new_ids[token_id] for token_id in PROMPT_TOKEN_IDS)
    grammar = GrammarSpec("start: /[a-m]{50}/", str(directory), ())
    cases = [(PENALIZED, None), (SAMPLED, None), (SAMPLED, grammar)]
    requests = [make_request(case[0], sequence_id=index, grammar=case[1], **fields) for index, case in enumerate(cases)]
    target = load_unchecked(directory, slot_count=3)
    draft = load_unchecked(draft_directory, slot_count=3)
    round_trip_queries = []

    def select_tokens(output, row, query, original=DeviceLogitsOutput.select_tokens):
        round_trip_queries.append(query)
        return original(output, row, query)

    def compile_and_wait(*arguments):
        future = compile_grammar_async(*arguments)
        future.result()
        return future

    monkeypatch.setattr("specd.draft_proc.draft_worker.compile_grammar_async", compile_and_wait)
    monkeypatch.setattr(DeviceLogitsOutput, "select_tokens", select_tokens)
    handler = make_draft_handler(draft, vocabulary_map=vocabulary_map)
    with connect_draft_client(handler, SLOW_TARGET_BUDGET, False) as propose:
        outputs_by_request = run_requests(target, *requests, propose=propose)
    assert [[output.num_accepted_tokens for output in outputs] for outputs in outputs_by_request] == [[0, 2]] * 3
    assert [query.position for query in round_trip_queries] == [3, 5, 6]  # the first token, and those after a draft's
    assert all(query.allowed_mask is not None for query in round_trip_queries)

    monkeypatch.setattr(DeviceLogitsOutput, "scanner", LogitsScanner())
    monkeypatch.setattr("specd.target_proc.sequence.Sequence.plan_queries", lambda sequence, draft: None)
    expected = run_requests(target, *requests)
    assert list(map(get_token_ids, outputs_by_request)) == list(map(get_token_ids, expected))


@pytest.mark.parametrize("layout", ["eagle3", "dflash", "dspark"])
def test_head_predictions_are_prefetched_and_match_host_sampler(get_head, monkeypatch, layout):
    _, head_directory, target_directory = get_head(layout)
    monkeypatch.setattr(head_backend, "validate_blocks", lambda *arguments: None)
    head = load_head(head_directory, target_directory, backend="cuda", max_context=80)
    comparisons = []

    def predict_and_compare(sampler, output, row, draft_token_ids, allowed_mask, original=Sampler.predict_top_tokens):
        top_tokens = original(sampler, output, row, draft_token_ids, allowed_mask)
        host_sampler = Sampler(SAMPLED, sampler._token_ids + draft_token_ids)
        comparisons.append(top_tokens[0][0] == host_sampler.sample_token(make_host_output([output.get_logits(row)]), 0))
        return top_tokens

    monkeypatch.setattr(Sampler, "predict_top_tokens", predict_and_compare)
    monkeypatch.setattr(DeviceLogitsOutput, "select_tokens", lambda *arguments: comparisons.append(False) or [(0, 1.0)])
    request = make_request(SAMPLED, max_tokens=4, prompt_token_ids=PROMPT_TOKEN_IDS)
    with (
        closing(load_backend(target_directory, tapped_layers=head.config.tapped_layers)) as target,
        connect_draft_client(make_draft_handler(None, head_backend=head), SLOW_TARGET_BUDGET, False) as propose,
    ):
        run_requests(target, request, propose=propose, taps_states=True)
    assert len(comparisons) > 1 and all(comparisons)
