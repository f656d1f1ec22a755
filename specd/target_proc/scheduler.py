"""Continuous batching: decides which sequences run in each step, and with which tokens. It touches no tensors."""

from collections.abc import Mapping

from specd.backends.protocol import ROOT_INDEX, Backend, Span
from specd.ipc.messages import AddRequest, Proposal, SequenceAborted, SequenceOutput
from specd.sampling.grammar_matcher import GrammarMatcher
from specd.target_proc.batch import ScheduledSequence, SchedulerOutput
from specd.target_proc.draft_selection import SelectedDraft, select_drafts
from specd.target_proc.fairness import PrefillAllocator, promote_blocked_sequence, sort_by_priority
from specd.target_proc.prompt_logprobs import PromptLogprobsCache
from specd.target_proc.sequence import Sequence
from specd.worker.prefix_cache import PrefixCache, Slot

MIXED_BATCH_FACTOR = 4  # the token budget of a pass with both prefill and decode, in multiples of memory_bound_tokens


class Scheduler:
    """A step calls `schedule`, then `build_batch` once the drafts are known, and `update` after the forward pass."""

    def __init__(self, backend: Backend, max_draft_tokens: int | None) -> None:
        limits = backend.limits
        self.sequences: list[Sequence] = []  # in priority order
        self.admitted: list[Sequence] = []  # those that the KV cache holds, as of the last call of `schedule`
        self._limits = limits
        self._prefix_cache = PrefixCache(backend)
        self._logprobs_cache = PromptLogprobsCache()
        max_tree_tokens = limits.max_tree_tokens or limits.max_span_tokens
        self._max_draft_tokens = min(max_draft_tokens or limits.default_max_draft_tokens, max_tree_tokens - 1)
        if not limits.supports_rollback:
            self._max_draft_tokens = 0
        self._mixed_token_budget = MIXED_BATCH_FACTOR * limits.memory_bound_tokens
        self._prefill_allocator = PrefillAllocator(
            self._estimate_uncomputed, self._get_or_allocate_slot, limits, self._mixed_token_budget
        )
        self._last_step_was_dedicated_prefill = False
        self._last_step_cost = 0  # in tokens

    def add_request(self, request: AddRequest, grammar_matcher: GrammarMatcher | None = None) -> None:
        self.sequences = sort_by_priority([*self.sequences, Sequence(request, grammar_matcher)])

    def remove_sequence(self, sequence_id: int) -> None:
        """Remove the sequence with `sequence_id`, if there is one. Its tokens stay in the prefix cache."""
        for sequence in [sequence for sequence in self.sequences if sequence.sequence_id == sequence_id]:
            self._free_slot(sequence)
            self.sequences = sort_by_priority([other for other in self.sequences if other is not sequence])

    def schedule(self) -> SchedulerOutput:
        """Admit and preempt sequences, and return those that may run in the next step."""
        self._admit_sequences()
        has_prefill_graph = self._limits.prefill_tokens_per_pass is not None
        sequences = self._alternate_prefill_and_decode() if has_prefill_graph else self.admitted
        decoding = [sequence for sequence in sequences if sequence.is_decoding]
        max_draft_tokens = dict.fromkeys(sequences, 0)
        for sequence in decoding:
            if sequence.request.speculation:  # the bonus token must fit in the output too
                max_draft_tokens[sequence] = min(sequence.num_remaining_tokens - 1, self._max_draft_tokens)
        return SchedulerOutput(max_draft_tokens, self.admitted, decoding)

    def build_batch(
        self, scheduler_output: SchedulerOutput, proposals: tuple[Proposal, ...], costs: tuple[float, ...]
    ) -> list[ScheduledSequence]:
        """Return the spans of the next forward pass, and evict cached prefixes until they fit.

        The pass verifies the draft tokens of `proposals` whose gain exceeds `costs`. Prefill gets the remaining tokens.
        """
        limits_by_id = {sequence.sequence_id: count for sequence, count in scheduler_output.max_draft_tokens.items()}
        if self._limits.max_logits_rows:  # each sequence needs a row of its own
            costs = costs[: 1 + max(0, self._limits.max_logits_rows - len(limits_by_id))]
        drafts = select_drafts(proposals, limits_by_id, costs, self._limits)
        self._prefix_cache.take_snapshots()
        batch = []
        for sequence, token_count in self._allocate_tokens(scheduler_output, drafts).items():
            draft = drafts[sequence.sequence_id]
            batch.append(ScheduledSequence(sequence, self._create_span(sequence, token_count, draft), draft))
        batch = self._preempt_to_fit(batch)
        token_count = sum([len(scheduled.span.token_ids) for scheduled in batch])
        self._last_step_cost = max(self._limits.memory_bound_tokens, token_count)
        return batch

    def update(self, batch: list[ScheduledSequence], outputs: list[SequenceOutput | SequenceAborted]) -> None:
        """Record the tokens of `batch` that are now in the KV cache, and remove the sequences that have ended."""
        outputs_by_id = {output.sequence_id: output for output in outputs}
        for scheduled in batch:
            sequence = scheduled.sequence
            assert sequence.slot
            output = outputs_by_id.get(sequence.sequence_id)
            if isinstance(output, SequenceAborted):
                self.remove_sequence(sequence.sequence_id)
                continue
            if output and output.token_ids:
                sequence.slot.num_computed_tokens = len(sequence.token_ids) - 1
            else:
                sequence.slot.num_computed_tokens += len(scheduled.span.token_ids)
            if output and output.finish_reason:
                self.remove_sequence(sequence.sequence_id)

    def _admit_sequences(self) -> None:
        """Admit the sequences that the KV cache holds, and preempt the others."""
        if self.admitted == self.sequences:
            max_growth = len(self.sequences) * (self._max_draft_tokens + self._limits.page_size)
            token_count = sum([len(sequence.token_ids) for sequence in self.sequences])
            if token_count + max_growth <= self._limits.kv_cache_tokens:
                return
        admitted, overflows = self._fit_sequences()
        eviction_costs = {sequence: min(overflow, len(sequence.token_ids)) for sequence, overflow in overflows.items()}
        if overflows and self._limits.needs_snapshots:  # evicting one page of such a sequence loses all of it
            max_length = max(len(sequence.token_ids) for sequence in self.sequences)
            eviction_costs = {sequence: cost + max_length for sequence, cost in eviction_costs.items()}
        if overflows and promote_blocked_sequence(eviction_costs, admitted, self._last_step_cost):
            self.sequences = sort_by_priority(self.sequences)
            admitted, overflows = self._fit_sequences()
        for sequence in overflows:
            self._free_slot(sequence)
        self.admitted = admitted

    def _fit_sequences(self) -> tuple[list[Sequence], dict[Sequence, int]]:
        """Return the sequences that fit in the KV cache in priority order, and the tokens lacking for each other one.

        The first sequence always fits.
        """
        admitted: list[Sequence] = []
        overflows = {}
        reserved_tokens = 0
        page_size = self._limits.page_size
        for sequence in self.sequences:
            max_length = len(sequence.request.prompt_token_ids) + sequence.request.max_tokens
            next_length = min(len(sequence.token_ids) + self._max_draft_tokens, max_length)
            required_tokens = -(-next_length // page_size) * page_size
            # A new sequence leaves one page for each other to grow into, or it would be preempted again immediately.
            margin = 0 if sequence in self.admitted else page_size * len(admitted)
            overflow = reserved_tokens + required_tokens + margin - self._limits.kv_cache_tokens
            if overflow > 0 or len(admitted) == self._limits.slot_count:
                overflows[sequence] = max(overflow, page_size)
            else:
                admitted.append(sequence)
                reserved_tokens += required_tokens
        return admitted, overflows

    def _preempt_to_fit(self, batch: list[ScheduledSequence]) -> list[ScheduledSequence]:
        """Evict cached prefixes, then preempt sequences, until the rest of `batch` fits. Its first span always does.

        Admission counts only pages. A recurrent cache can still be full, if many prompts continue after long drafts.
        """
        candidates = (sequence for sequence in reversed(self.admitted) if sequence is not batch[0].sequence)
        while not self._prefix_cache.evict_to_fit([scheduled.span for scheduled in batch]):
            sequence = next(candidates)
            self._free_slot(sequence)
            batch = [scheduled for scheduled in batch if scheduled.sequence is not sequence]
        return batch

    def _alternate_prefill_and_decode(self) -> list[Sequence]:
        """Return one sequence for a dedicated prefill pass, or all that need none. The two kinds of step alternate."""
        unstarted = []
        started = []
        for sequence in self.admitted:
            if self._get_or_allocate_slot(sequence).num_computed_tokens:
                started.append(sequence)
            else:
                unstarted.append(sequence)
        is_prefill = bool(unstarted) and not (started and self._last_step_was_dedicated_prefill)
        self._last_step_was_dedicated_prefill = is_prefill
        return unstarted[:1] if is_prefill else started

    def _allocate_tokens(
        self, scheduler_output: SchedulerOutput, drafts: Mapping[int, SelectedDraft]
    ) -> dict[Sequence, int]:
        """Return each scheduled sequence's token count. Decoding comes first, and prefill gets what is left."""
        decode_counts = {
            sequence: 1 + len(drafts[sequence.sequence_id].token_ids) for sequence in scheduler_output.decoding
        }
        if scheduler_output.is_decode_only:
            return decode_counts
        num_decode_tokens = sum(decode_counts.values())
        token_budget = self._limits.max_batched_tokens
        if num_decode_tokens:
            mixed_budget = max(self._mixed_token_budget, num_decode_tokens + self._limits.memory_bound_tokens)
            token_budget = min(token_budget, mixed_budget)
        prefilling = [sequence for sequence in scheduler_output.sequences if sequence not in decode_counts]
        prefill_budget = token_budget - num_decode_tokens
        if self._limits.max_logits_rows and any(sequence.prompt_logprobs for sequence in prefilling):
            prefill_budget = min(prefill_budget, max(1, self._limits.max_logits_rows - num_decode_tokens))
        return decode_counts | self._prefill_allocator.allocate(prefilling, prefill_budget)

    def _create_span(self, sequence: Sequence, token_count: int, draft: SelectedDraft) -> Span:
        """Return the next `token_count` tokens to prefill or, in decode, the last token with `draft` below it."""
        slot = self._get_or_allocate_slot(sequence)
        start = slot.num_computed_tokens
        if sequence.is_decoding:
            parent_indices = [ROOT_INDEX, *[index + 1 for index in draft.parent_indices]]
            token_ids = [sequence.token_ids[-1], *draft.token_ids]
            commit_length = slot.limit_commit_length(start + 1)
            queries = sequence.plan_queries(draft)
            return Span(slot.index, start, token_ids, parent_indices, len(token_ids), 0, commit_length, None, queries)
        first_logits_position = sequence.first_logits_position
        if self._limits.prefers_full_prefill(start, first_logits_position + 1):
            token_count = first_logits_position + 1
        for other in self.sequences:
            if not other.slot:
                self._prefix_cache.plan_shared_snapshot(slot, other.token_ids, other.request.cache_salt)
        end = slot.limit_prefill_end(min(start + token_count, len(sequence.token_ids)))
        num_logits = max(0, end - first_logits_position)
        token_ids = sequence.token_ids[start:end]
        queries = sequence.plan_queries(draft) if end == len(sequence.token_ids) else None
        return Span(slot.index, start, token_ids, None, num_logits, 0, slot.limit_commit_length(end), None, queries)

    def _estimate_uncomputed(self, sequence: Sequence) -> int:
        """Return how many tokens `sequence` has yet to prefill. The count is exact once it has a slot."""
        if sequence.slot:
            return len(sequence.token_ids) - sequence.slot.num_computed_tokens
        if sequence.estimated_cached_count is None:
            if sequence.prompt_logprobs:
                self._logprobs_cache.copy_cached_entries(sequence.prompt_logprobs)
            token_ids = sequence.token_ids[: sequence.first_logits_position + 1]
            _, cached_count = self._prefix_cache.find_prefix(token_ids, sequence.request.cache_salt)
            sequence.estimated_cached_count = cached_count
        return len(sequence.token_ids) - sequence.estimated_cached_count

    def _get_or_allocate_slot(self, sequence: Sequence) -> Slot:
        if not sequence.slot:
            if sequence.prompt_logprobs:
                self._logprobs_cache.copy_cached_entries(sequence.prompt_logprobs)
                self._logprobs_cache.add_prompt(sequence.prompt_logprobs)
            sequence.slot = self._prefix_cache.allocate(
                sequence.token_ids, sequence.request.cache_salt, max_length=sequence.first_logits_position
            )
            sequence.num_cached_tokens = sequence.slot.num_computed_tokens
        return sequence.slot

    def _free_slot(self, sequence: Sequence) -> None:
        if sequence.slot:
            self._prefix_cache.free(sequence.slot)
        sequence.slot = None
        sequence.estimated_cached_count = None
