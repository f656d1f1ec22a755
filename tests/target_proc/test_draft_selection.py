"""The selection of the draft tokens that a forward pass verifies."""

import math
from dataclasses import replace

import pytest

from specd.backends.protocol import ROOT_INDEX
from specd.ipc.messages import Proposal
from specd.target_proc.draft_selection import EMPTY_DRAFT, SelectedDraft, select_drafts
from tests.support.scheduling import SIMULATED_LIMITS, ZERO_COSTS, make_chain_proposal


def test_most_probable_tokens_of_batch_are_selected_in_depth_first_order():
    tree = Proposal(0, (10, 11, 12, 13), (ROOT_INDEX, ROOT_INDEX, 0, 1), (0.6, 0.35, 0.5, 0.1))
    chain = make_chain_proposal(1, [5, 6, 7])
    costs = (0, 0, 0, 0, 0, 0.1, 0.2)

    drafts = select_drafts([tree, chain], {0: 9, 1: 2, 2: 9}, costs, SIMULATED_LIMITS)

    assert drafts[0] == SelectedDraft((10, 12, 11), (ROOT_INDEX, 0, ROOT_INDEX), node_indices=(0, 2, 1))
    assert drafts[1].token_ids == (5, 6)
    assert drafts[2] == EMPTY_DRAFT


@pytest.mark.parametrize(
    ("token_id", "parent_index", "acceptance_prob"),
    [(-1, 0, 1.0), (100, 0, 1.0), (6, 1, 1.0), (6, -2, 1.0), (6, ROOT_INDEX, 1.0), (6, 0, 1.5), (6, 0, math.nan)],
)
def test_chain_is_truncated_at_first_invalid_token(token_id, parent_index, acceptance_prob):
    proposal = Proposal(0, (5, token_id, 7), (ROOT_INDEX, parent_index, 1), (1.0, acceptance_prob, 1.0))
    drafts = select_drafts([proposal], {0: 9}, ZERO_COSTS, replace(SIMULATED_LIMITS, supports_trees=False))
    assert drafts[0].token_ids == (5,)
