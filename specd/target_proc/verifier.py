"""The acceptance rule: a draft token is accepted if and only if the target samples the same token."""

from collections.abc import Callable, Iterator, Sequence

from specd.backends.protocol import ROOT_INDEX
from specd.ipc.messages import ACCEPTED, NOT_VERIFIED, REJECTED, DraftOutcome
from specd.target_proc.draft_selection import SelectedDraft


def walk_draft_tree(draft: SelectedDraft, sample_after: Callable[[int], int]) -> Iterator[tuple[int, int | None]]:
    """Yield each token that the target samples, with the index of the draft token that it matches.

    `sample_after(node_index)` samples the token after a node of `draft`, or after ROOT_INDEX. The last token yielded is
    the bonus token, whose index is None.
    """
    if not draft.token_ids:
        yield sample_after(ROOT_INDEX), None
        return
    edges = zip(draft.parent_indices, draft.token_ids, strict=True)
    child_indices = {edge: index for index, edge in enumerate(edges)}
    node_index: int | None = ROOT_INDEX
    while node_index is not None:
        token_id = sample_after(node_index)
        node_index = child_indices.get((node_index, token_id))
        yield token_id, node_index


def compute_acceptance_mask(
    draft: SelectedDraft, accepted_indices: Sequence[int], num_output_tokens: int
) -> tuple[int, ...]:
    """Return the outcome of each token of `draft`, in the order of its proposal.

    `accepted_indices` is the accepted path. `num_output_tokens` also counts the bonus token, if one was sampled.
    """
    if not draft.token_ids:
        return ()
    verified_parents = set([ROOT_INDEX, *accepted_indices][:num_output_tokens])
    mask = [REJECTED if parent_index in verified_parents else NOT_VERIFIED for parent_index in draft.parent_indices]
    for index in accepted_indices:
        mask[index] = ACCEPTED
    return tuple([mask[index] for index in draft.node_indices])


def find_nodes_near_output(draft: SelectedDraft, accepted_indices: Sequence[int]) -> set[int]:
    """Return ROOT_INDEX, the draft tokens that were accepted or rejected, and the children of the rejected ones.

    Only the target's top tokens after these are recycled. A long rejected branch would reinforce itself, like "0000".
    """
    near_indices = {ROOT_INDEX, *accepted_indices}
    for _ in range(2 if draft.token_ids else 0):
        near_indices.update([index for index, parent in enumerate(draft.parent_indices) if parent in near_indices])
    return near_indices


def list_draft_outcomes(draft: SelectedDraft, acceptance_mask: Sequence[int]) -> tuple[DraftOutcome, ...]:
    """Return the depth, the proposer and the outcome of each token of `draft`, in the order of its proposal."""
    if not draft.token_ids:
        return ()
    depths = {ROOT_INDEX: 0}
    for index, parent_index in enumerate(draft.parent_indices):
        depths[index] = depths[parent_index] + 1
    return tuple(map(DraftOutcome, map(depths.__getitem__, draft.node_indices), draft.proposers, acceptance_mask))
