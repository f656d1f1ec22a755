"""Proposes the top tokens of a small model."""

from collections.abc import Sequence
from typing import Any

from specd.backends.protocol import Backend
from specd.draft_proc.proposers.base import ProposerContext
from specd.draft_proc.proposers.draft_sequence import DraftSequence
from specd.draft_proc.proposers.model_proposer import ModelProposer
from specd.draft_proc.proposers.model_sequence import ModelSequence
from specd.draft_proc.proposers.pipelined_model import PipelinedModelProposer
from specd.draft_proc.proposers.translated_sequence import TranslatedSequence
from specd.draft_proc.tree import DraftTree
from specd.ipc.messages import OpenSequence
from specd.worker.prefix_cache import Slot

# A truncated prompt keeps at least these many tokens at its ends. A tail of 128 lost a quarter of the draft tokens.
HEAD_TOKEN_COUNT = 128
TAIL_TOKEN_COUNT = 512
TRUNCATION_MULTIPLE = 256  # of the number of removed tokens, so that a chat's next turn often hits the prefix cache


def create_draft_model_proposer(context: ProposerContext) -> "DraftModelProposer | None":
    if context.backend is None:
        return None
    if context.pipelined_backend and not context.vocabulary_map:
        return PipelinedDraftModelProposer(context.backend, context)
    return DraftModelProposer(context.backend, context)


class DraftModelProposer(ModelProposer):
    name = "draft_model"

    def __init__(self, backend: Backend, context: ProposerContext) -> None:
        super().__init__(backend, context)
        self._truncates_prompt = context.truncates_prompt
        self._vocabulary_map = context.vocabulary_map

    def _create_sequence(self, tree: DraftTree, message: OpenSequence) -> ModelSequence[Any]:
        if self._vocabulary_map:
            slot = self._allocate_slot(message.draft_prompt_token_ids, message.cache_salt)
            return TranslatedSequence(self._backend, slot, tree, message.sampling_params, self._vocabulary_map)
        slot = self._allocate_slot(tree.token_ids, message.cache_salt)
        return DraftSequence(self._backend, slot, tree, message.sampling_params)

    def _allocate_slot(self, token_ids: Sequence[int], cache_salt: int) -> Slot:
        kept_token_ids = _truncate_prompt(token_ids) if self._truncates_prompt else list(token_ids)
        return self._prefix_cache.allocate(kept_token_ids, cache_salt)


class PipelinedDraftModelProposer(DraftModelProposer, PipelinedModelProposer):
    """A draft model with the target's tokenizer, on a backend that launches a pass without waiting."""


def _truncate_prompt(token_ids: Sequence[int]) -> list[int]:
    """Return `token_ids` without their middle, in which n-gram lookup finds most of what the model would."""
    excess_count = max(0, len(token_ids) - HEAD_TOKEN_COUNT - TAIL_TOKEN_COUNT)
    removed_count = excess_count // TRUNCATION_MULTIPLE * TRUNCATION_MULTIPLE
    return [*token_ids[:HEAD_TOKEN_COUNT], *token_ids[HEAD_TOKEN_COUNT + removed_count :]]
