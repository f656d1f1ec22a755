"""The proposals of n-gram lookup."""

import pytest

from tests.draft_proc.helpers import propose_chain
from tests.support.draft_link import SLOW_TARGET_BUDGET, connect_draft_client, make_draft_handler
from tests.support.scheduling import SAMPLING_PARAMS, get_token_ids, make_request, run_requests

pytestmark = pytest.mark.usefixtures("only_draft_model")


@pytest.mark.parametrize(
    ("text", "expected_draft"),
    [(b"abcdefgh cdx abcd", b"efg"), (b"abababab", b"aba"), (b"abc", b""), (b"a", b""), (b"aaaaaa", b"aaa")],
)
def test_lookup_continues_longest_match(text, expected_draft):
    proposal = propose_chain(text[:1], text[1:], max_draft_tokens=3)
    assert bytes(proposal.draft_token_ids) == expected_draft


@pytest.mark.parametrize(
    ("ngram_settings", "max_accepted_tokens"), [({}, 8), ({"ngram_max_tokens": 3}, 3), ({"ngram_min_match": 16}, 0)]
)
def test_lookup_settings_limit_draft_length(tiny_model, backend_factory, ngram_settings, max_accepted_tokens):
    target = backend_factory(tiny_model)
    reference = tuple(get_token_ids(*run_requests(target, make_request(SAMPLING_PARAMS[1], 15))))
    request = make_request(SAMPLING_PARAMS[1], 15, reference_token_ids=(reference,))
    with connect_draft_client(make_draft_handler(None, **ngram_settings), SLOW_TARGET_BUDGET) as propose:
        (outputs,) = run_requests(target, request, propose=propose)
    assert max(output.num_accepted_tokens for output in outputs) == max_accepted_tokens
