"""The proposers that the draft process runs, beside the lookup that is part of each tree."""

from collections.abc import Callable

from specd.draft_proc.proposers.base import BatchedProposer, NodeProposer, ProposerContext
from specd.draft_proc.proposers.draft_head import create_head_proposer
from specd.draft_proc.proposers.draft_model import create_draft_model_proposer

# A proposer's class, or a function that returns None if its proposer does not apply.
ProposerFactory = Callable[[ProposerContext], NodeProposer | BatchedProposer | None]

PROPOSER_FACTORIES: list[ProposerFactory] = [
    create_draft_model_proposer,
    create_head_proposer,
]


def create_proposers(context: ProposerContext) -> list[NodeProposer | BatchedProposer]:
    proposers = [factory(context) for factory in PROPOSER_FACTORIES]
    return [proposer for proposer in proposers if proposer is not None]
