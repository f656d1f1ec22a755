"""Samples the target model's tokens from the logits of a batch, and verifies the drafts against them."""

from collections.abc import Sequence
from typing import cast

from specd.backends.protocol import ROOT_INDEX, Backend, ForwardOutput, HiddenStateBackend, TokenLogprobs
from specd.errors import RequestError
from specd.ipc.messages import SequenceAborted, SequenceOutput
from specd.sampling.sampler import try_get_top_tokens
from specd.target_proc.batch import ScheduledSequence
from specd.target_proc.state_buffer import CommittedRows, keep_states
from specd.target_proc.verifier import (
    compute_acceptance_mask,
    find_nodes_near_output,
    list_draft_outcomes,
    walk_draft_tree,
)


class ModelRunner:
    """With `taps_states`, the backend has tapped layers, whose states are kept for each sequence with speculation."""

    def __init__(self, backend: Backend, taps_states: bool = False) -> None:
        self._backend = backend
        self._taps_states = taps_states

    def verify_batch(
        self, batch: list[ScheduledSequence], logits_output: ForwardOutput
    ) -> list[SequenceOutput | SequenceAborted]:
        """Return an output for each sequence of `batch` whose span reaches its last token, given the pass's logits.

        Non-finite logits or an unsatisfiable grammar abort only their own sequence.
        """
        outputs: list[SequenceOutput | SequenceAborted] = []
        committed_rows = []
        first_row = 0
        first_token_index = 0
        for scheduled in batch:
            span = scheduled.span
            committed_indices: Sequence[int] = range(len(span.token_ids) - len(scheduled.draft.token_ids))
            sequence = scheduled.sequence
            try:
                root_row = first_row + _extend_prompt_logprobs(scheduled, logits_output, first_row)
                if root_row < first_row + span.num_logits:
                    output, accepted_indices = self._verify_draft(scheduled, logits_output, root_row)
                    outputs.append(output)
                    committed_indices = [*committed_indices, *(index + 1 for index in accepted_indices)]
            except (FloatingPointError, RequestError) as error:
                outputs.append(SequenceAborted(sequence.sequence_id, str(error)))
            if self._taps_states and sequence.request.speculation:
                rows = [first_token_index + index for index in committed_indices]
                committed_rows.append(CommittedRows(sequence.unsent_states, span.start, rows, len(sequence.token_ids)))
            first_row += span.num_logits
            first_token_index += len(span.token_ids)
        if committed_rows:
            keep_states(cast(HiddenStateBackend, self._backend), committed_rows)
        return outputs

    def _verify_draft(
        self, scheduled: ScheduledSequence, logits_output: ForwardOutput, first_row: int
    ) -> tuple[SequenceOutput, list[int]]:
        """Append the accepted draft tokens and the bonus token to the sequence, whose logits start at `first_row`.

        Each token is appended before the next is sampled, so that penalties, grammar and stop conditions are those of
        plain decoding. Return the output, and the indices of the accepted tokens in the draft.
        """
        sequence = scheduled.sequence
        draft = scheduled.draft
        top_logprob_count = sequence.request.top_logprob_count
        token_ids = []
        accepted_indices = []
        logprobs: list[TokenLogprobs] = []

        def sample_after(node_index: int) -> int:
            row = first_row + 1 + node_index  # the span starts with the root
            token_id = sequence.sample_token(logits_output, row)
            if top_logprob_count is not None:
                logprobs.extend(logits_output.compute_logprobs(row, [token_id], top_logprob_count))
            return token_id

        for token_id, node_index in () if sequence.finish_reason else walk_draft_tree(draft, sample_after):
            token_ids.append(token_id)
            if node_index is not None:
                accepted_indices.append(node_index)
            sequence.append_token(token_id)
            if sequence.finish_reason:
                break

        if accepted_indices:
            span_indices = [0, *(index + 1 for index in accepted_indices)]
            self._backend.compact_tree(scheduled.span.slot, scheduled.span.start, span_indices)
        sequence.acceptance_mask = compute_acceptance_mask(draft, accepted_indices, len(token_ids))
        if sequence.request.speculation and not sequence.finish_reason:
            # Non-finite logits after a rejected token must abort nothing.
            near_indices = find_nodes_near_output(draft, accepted_indices)
            sequence.top_tokens = tuple(
                [
                    try_get_top_tokens(logits_output, first_row + 1 + index) if index in near_indices else []
                    for index in (ROOT_INDEX, *draft.node_indices)
                ]
            )
        has_bonus_token = len(token_ids) > len(accepted_indices)
        last_accepted_index = accepted_indices[-1] if accepted_indices else ROOT_INDEX
        output = SequenceOutput(
            sequence_id=sequence.sequence_id,
            token_ids=tuple(token_ids),
            num_draft_tokens=len(draft.token_ids),
            num_accepted_tokens=len(accepted_indices),
            has_correction=has_bonus_token and last_accepted_index in draft.parent_indices,
            finish_reason=sequence.finish_reason,
            num_cached_tokens=sequence.num_cached_tokens,
            logprobs=tuple(logprobs),
            draft_outcomes=list_draft_outcomes(draft, sequence.acceptance_mask),
            prompt_logprobs=sequence.drain_prompt_logprobs(),
        )
        return output, accepted_indices


def _extend_prompt_logprobs(scheduled: ScheduledSequence, logits_output: ForwardOutput, first_row: int) -> int:
    """Record the logprobs of the prompt tokens that the span's rows predict, and return how many rows those are."""
    prompt = scheduled.sequence.prompt_logprobs
    if not prompt:
        return 0
    start = 1 + len(prompt.entries)
    token_ids = prompt.token_ids[start : start + scheduled.span.num_logits]
    prompt.entries += logits_output.compute_logprobs(first_row, token_ids, prompt.top_count)
    return len(token_ids)
