"""The state of one sequence in the target process."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial

from specd.backends.protocol import LogitsOutput, TokenLogprobs
from specd.backends.selection import SelectionQuery
from specd.errors import RequestError
from specd.ipc.messages import FINISH_LENGTH, FINISH_STOP, AddRequest
from specd.sampling.grammar_matcher import GrammarMatcher
from specd.sampling.sampler import Sampler, TokenMask
from specd.target_proc.draft_selection import SelectedDraft
from specd.target_proc.prompt_logprobs import PromptLogprobs
from specd.target_proc.state_buffer import HiddenStateBuffer
from specd.worker.prefix_cache import Slot


class Sequence:
    def __init__(self, request: AddRequest, grammar_matcher: GrammarMatcher | None) -> None:
        self.sequence_id = request.sequence_id
        self.request = request
        self.token_ids = [*request.prompt_token_ids, *request.output_token_ids]
        self.finish_reason = None if request.max_tokens else FINISH_LENGTH
        self.acceptance_mask: tuple[int, ...] = ()  # of the last step
        self.top_tokens: tuple[list[tuple[int, float]], ...] = ()  # of the last step, as in VerifyResult
        self.unsent_states = HiddenStateBuffer()
        self.prompt_logprobs: PromptLogprobs | None = None  # if requested, until the first output has reported them
        if request.prompt_top_logprob_count is not None:
            top_count = request.prompt_top_logprob_count
            self.prompt_logprobs = PromptLogprobs(list(request.prompt_token_ids), top_count, request.cache_salt)
        self._grammar_matcher = grammar_matcher
        self._sampler = Sampler(request.sampling_params, self.token_ids)
        self._queried_mask: TokenMask = None  # that of the next token, if a query has it

        # The scheduler's state.
        self.slot: Slot | None = None  # None until it is first scheduled, and while it is preempted
        self.num_cached_tokens = 0  # tokens that its slot contained when it was allocated
        self.estimated_cached_count: int | None = None  # tokens in the prefix cache, until it has a slot
        self.priority = self.sequence_id  # lower values run first. A promotion sets it below all others.
        self.wait_credit = 0.0  # its fraction of the tokens computed while the KV cache could not hold it

    @property
    def num_output_tokens(self) -> int:
        return len(self.token_ids) - len(self.request.prompt_token_ids)

    @property
    def num_remaining_tokens(self) -> int:
        return self.request.max_tokens - self.num_output_tokens

    @property
    def first_logits_position(self) -> int:
        """The first position whose logits are yet to be computed. A cached prefix is reusable only up to there."""
        return len(self.prompt_logprobs.entries) if self.prompt_logprobs else len(self.token_ids) - 1

    @property
    def is_decoding(self) -> bool:
        """Whether it has output, and every token but the last is in the KV cache."""
        return (
            self.num_output_tokens > 0
            and self.slot is not None
            and self.slot.num_computed_tokens == len(self.token_ids) - 1
        )

    def sample_token(self, logits_output: LogitsOutput, row: int) -> int:
        """Return the next token from the logits in `row`, subject to the grammar."""
        return self._sampler.sample_token(logits_output, row, self._compute_allowed_mask(logits_output, row))

    def plan_queries(self, draft: SelectedDraft) -> Callable[[int], list[SelectionQuery | None]] | None:
        """Return `Span.list_queries` for the rows of the last token and of `draft`."""
        return partial(self._list_queries, draft) if self._sampler.needs_queries or self._grammar_matcher else None

    def append_token(self, token_id: int) -> None:
        """Commit `token_id`, and set `finish_reason` if it is the last token."""
        self.token_ids.append(token_id)
        self._queried_mask = None
        matcher = self._grammar_matcher
        if matcher:
            matcher.accept_tokens(self.token_ids)
        if token_id in self.request.eos_token_ids or (matcher and matcher.is_terminated):
            self.finish_reason = FINISH_STOP
        elif self.num_remaining_tokens == 0:
            self.finish_reason = FINISH_LENGTH

    def drain_prompt_logprobs(self) -> tuple[TokenLogprobs, ...]:
        """Return the prompt's logprobs on the first call after its prefill, and none afterwards."""
        entries = tuple(self.prompt_logprobs.entries) if self.prompt_logprobs else ()
        self.prompt_logprobs = None
        return entries

    def _list_queries(self, draft: SelectedDraft, vocab_size: int) -> list[SelectionQuery | None]:
        """Only the first query has the grammar's mask, since a rejected token must not make the matcher fail."""
        if self._grammar_matcher and self.num_output_tokens:
            with suppress(RequestError):  # `sample_token` raises it again, for this sequence alone
                self._queried_mask = self._grammar_matcher.compute_allowed_mask()
        make_query = self._sampler.make_query
        queries = [make_query(vocab_size, (), self._queried_mask)]
        paths: list[tuple[int, ...]] = [()]
        for token_id, parent_index in zip(draft.token_ids, draft.parent_indices, strict=True):
            paths.append((*paths[parent_index + 1], token_id))
            queries.append(make_query(vocab_size, paths[-1]))
        return queries

    def _compute_allowed_mask(self, logits_output: LogitsOutput, row: int) -> TokenMask:
        if self._queried_mask is not None or not (self._grammar_matcher and self.request.grammar):
            return self._queried_mask
        allowed_mask = self._grammar_matcher.compute_allowed_mask()
        # Masking prose must not push the model into a reasoning block, which it may never end.
        reasoning_token_id = self.request.grammar.reasoning_start_token_id
        if reasoning_token_id is not None and not self.num_output_tokens:
            allowed_mask[reasoning_token_id] = self._sampler.sample_token(logits_output, row) == reasoning_token_id
        return allowed_mask
