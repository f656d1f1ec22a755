"""Selects the proposed draft tokens that a forward pass verifies, and orders them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from operator import itemgetter

from specd.backends.protocol import ROOT_INDEX, BackendLimits
from specd.ipc.messages import Proposal
from specd.worker.draft_budget import choose_num_draft_tokens


@dataclass(frozen=True, slots=True)
class SelectedDraft:
    """The first draft tokens of a proposal, in depth-first order.

    In that order, the most probable branch is contiguous in the KV cache, so accepting it moves nothing.
    """

    token_ids: tuple[int, ...] = ()
    parent_indices: tuple[int, ...] = ()  # each an earlier index into token_ids, or ROOT_INDEX
    node_indices: tuple[int, ...] = ()  # in the proposal's order: the index of each token in token_ids
    proposers: tuple[str, ...] = ()  # in the proposal's order


EMPTY_DRAFT = SelectedDraft()


def select_drafts(
    proposals: Sequence[Proposal], max_draft_tokens: Mapping[int, int], costs: Sequence[float], limits: BackendLimits
) -> dict[int, SelectedDraft]:
    """Return, by sequence id, the draft tokens of the whole batch that maximize the expected gain minus `costs`.

    `max_draft_tokens` has the limit of each scheduled sequence, by id. Proposals for other sequences are ignored.
    """
    if not proposals:
        return dict.fromkeys(max_draft_tokens, EMPTY_DRAFT)
    proposals_by_id = {proposal.sequence_id: proposal for proposal in proposals}
    candidates = [
        (path_prob, sequence_id)
        for sequence_id, max_count in max_draft_tokens.items()
        if sequence_id in proposals_by_id
        for path_prob in _compute_path_probs(proposals_by_id[sequence_id], max_count, limits)
    ]
    candidates.sort(key=itemgetter(0), reverse=True)
    selected_count = choose_num_draft_tokens([path_prob for path_prob, _ in candidates], costs)
    counts = dict.fromkeys(max_draft_tokens, 0)
    for _, sequence_id in candidates[:selected_count]:
        counts[sequence_id] += 1
    return {
        sequence_id: _order_depth_first(proposals_by_id[sequence_id], count) if count else EMPTY_DRAFT
        for sequence_id, count in counts.items()
    }


def _compute_path_probs(proposal: Proposal, max_count: int, limits: BackendLimits) -> list[float]:
    """Return the path probabilities of up to `max_count` first tokens of `proposal`, stopping at an invalid token.

    The result is clamped to be non-increasing, so that a selected token's predecessors are selected too.
    """
    path_probs = {ROOT_INDEX: 1.0}
    clamped_probs = []
    min_path_prob = 1.0
    nodes = zip(
        range(max_count), proposal.draft_token_ids, proposal.parent_indices, proposal.acceptance_probs, strict=False
    )
    for index, token_id, parent_index, acceptance_prob in nodes:
        is_in_range = 0 <= token_id < limits.vocab_size and 0 <= acceptance_prob <= 1  # false for NaN
        has_valid_parent = parent_index in path_probs and (limits.supports_trees or parent_index == index - 1)
        if not (is_in_range and has_valid_parent):
            break
        path_prob = path_probs[index] = path_probs[parent_index] * acceptance_prob
        if path_prob < min_path_prob:
            min_path_prob = path_prob
        clamped_probs.append(min_path_prob)
    return clamped_probs


def _order_depth_first(proposal: Proposal, count: int) -> SelectedDraft:
    """Return the first `count` tokens of `proposal` in depth-first order, visiting siblings in the proposal's order."""
    children: dict[int, list[int]] = {}
    for index in reversed(range(count)):
        children.setdefault(proposal.parent_indices[index], []).append(index)
    new_indices = {ROOT_INDEX: ROOT_INDEX}
    token_ids: list[int] = []
    parent_indices = []
    stack = children[ROOT_INDEX]
    while stack:
        index = stack.pop()
        new_indices[index] = len(token_ids)
        token_ids.append(proposal.draft_token_ids[index])
        parent_indices.append(new_indices[proposal.parent_indices[index]])
        stack += children.get(index, ())
    node_indices = tuple([new_indices[index] for index in range(count)])
    return SelectedDraft(tuple(token_ids), tuple(parent_indices), node_indices, proposal.proposers[:count])
