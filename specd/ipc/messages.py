"""Every message between the daemon and the target, draft and compile processes.

Messages are tagged, and decoding checks the type of every field: a bool is not accepted as an int, nor a float as an
int, nor an int as a bool. The untagged structs are parts of messages.
"""

from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from specd.backends.protocol import CheckpointReference, ModelSpec, TokenLogprobs
from specd.sampling.params import GrammarSpec, SamplingParams

# The entries of an acceptance mask. A draft token is not verified if one of its ancestors was rejected.
REJECTED = 0
ACCEPTED = 1
NOT_VERIFIED = 2

FINISH_STOP = "stop"
FINISH_LENGTH = "length"


class ForwardPassTiming(NamedTuple):
    """One forward pass of a model. Times are from `time.monotonic`, which all processes share."""

    start_time: float
    end_time: float
    token_count: int


class DraftOutcome(NamedTuple):
    """One draft token of a forward pass. A child of the last committed token has `depth` 1."""

    depth: int
    proposer: str
    outcome: int  # REJECTED, ACCEPTED or NOT_VERIFIED


class ProposerConfig(msgspec.Struct, frozen=True):
    """The settings of all proposers. Only the draft process reads them.

    `ngram_min_match` is the length of the shortest n-gram that lookup matches. `ngram_max_tokens` limits the
    consecutive draft tokens from node proposers alone, such as lookup.
    """

    ngram_min_match: int = 1
    ngram_max_tokens: int | None = None


class DraftAddress(msgspec.Struct, frozen=True):
    """The socket between one target process and one draft process.

    `epoch` increases whenever either is replaced, so that messages from a dead process are dropped.
    """

    endpoint: str
    epoch: int


# Starting a worker


class LoadTarget(msgspec.Struct, frozen=True, tag=True):
    """Daemon to target, as the first message: load the model.

    `small_files` is the daemon's snapshot of the checkpoint's small files, as (file name, content) pairs.
    """

    model_spec: ModelSpec
    max_draft_tokens: int | None
    small_files: tuple[tuple[str, bytes], ...]


class LoadDraft(msgspec.Struct, frozen=True, tag=True):
    """Daemon to draft process, as the first message: create the proposers.

    `model_spec` is None if there is no draft model. With `draft_ahead`, it may compute while the target does.
    `target_tokenizer` is set if the draft model has another tokenizer.
    """

    model_spec: ModelSpec | None
    proposer_config: ProposerConfig
    draft_ahead: bool
    target_tokenizer: CheckpointReference | None = None


class CompileRequest(msgspec.Struct, frozen=True, tag=True):
    """`specd compile` to the compile process, as the first message. `output_directory` is None for the cache."""

    model_spec: ModelSpec
    output_directory: str | None
    dry_run: bool
    includes_lookup: bool = False  # also compile or check the draft process's own kernels, which only the cache holds


class CompileResponse(msgspec.Struct, frozen=True, tag=True):
    """Compile process to `specd compile`. `compile_reason` is why the model needed compiling, or None if it did not."""

    compile_reason: str | None


class LogMessage(msgspec.Struct, frozen=True, tag=True):
    """Worker to daemon, while it loads: one line for the log."""

    text: str


class LoadProgress(msgspec.Struct, frozen=True, tag=True):
    """Worker to daemon, while it loads: the completed `fraction` of `stage`."""

    stage: str
    fraction: float


class WorkerReady(msgspec.Struct, frozen=True, tag=True):
    """Worker to daemon: loading has finished.

    `max_pass_seconds` estimates its model's longest forward pass. `weights_digest` is of the files that the target
    loaded.
    """

    max_pass_seconds: float
    weights_digest: str = ""


class LoadFailed(msgspec.Struct, frozen=True, tag=True):
    """Worker to daemon, instead of WorkerReady."""

    reason: str
    code: str | None = None  # as Error.code


# Connecting the workers


class ConnectDraft(msgspec.Struct, frozen=True, tag=True):
    """Daemon to target: request drafts from `address` from now on, or none if it is None."""

    address: DraftAddress | None


class ConnectTarget(msgspec.Struct, frozen=True, tag=True):
    """Daemon to draft process: close all sequences, and listen at `address` for a new target."""

    address: DraftAddress


class Ping(msgspec.Struct, frozen=True, tag=True):
    """Daemon to draft process, when a draft is overdue. The draft loop sends it back."""


# Between the daemon and the target


class AddRequest(msgspec.Struct, frozen=True, tag=True):
    """Daemon to target: start a sequence, or resume it after `output_token_ids`.

    The prompt is shorter than the context, and `max_tokens` fits in the context after it. `top_logprob_count` is the
    number of most probable tokens to report with each output token, or None for no logprobs. A cached prefix is reused
    only under the same `cache_salt`. Resources are divided by `client_id` and then by `request_id`; a request has one
    sequence for each choice. A `background` sequence has lower priority than all others. `reference_token_ids` holds
    the further texts that n-gram lookup searches. `draft_prompt_token_ids` is the prompt of a draft model with another
    tokenizer. `prompt_top_logprob_count` is for the prompt's tokens what `top_logprob_count` is for the output's; it
    requires that there is no output yet, and lets `max_tokens` be 0.
    """

    sequence_id: int
    prompt_token_ids: tuple[int, ...]
    sampling_params: SamplingParams
    max_tokens: int
    eos_token_ids: tuple[int, ...]
    speculation: bool
    output_token_ids: tuple[int, ...] = ()
    top_logprob_count: int | None = None
    cache_salt: int = 0
    client_id: int = 0
    request_id: int = 0
    background: bool = False
    reference_token_ids: tuple[tuple[int, ...], ...] = ()
    grammar: GrammarSpec | None = None
    draft_prompt_token_ids: tuple[int, ...] = ()
    prompt_top_logprob_count: int | None = None


class CancelSequence(msgspec.Struct, frozen=True, tag=True):
    """Daemon to target: remove a sequence, which may have finished already."""

    sequence_id: int


class SequenceOutput(msgspec.Struct, frozen=True, tag=True):
    """The tokens that one step added to one sequence.

    The step verified `num_draft_tokens`, and the first `num_accepted_tokens` of `token_ids` came from the draft.
    `has_correction` is whether the token after those replaced a rejected draft token. `num_cached_tokens` were in the
    prefix cache when the sequence got its slot. `logprobs` has one entry for each token, if requested. So has
    `prompt_logprobs` in the first output, for each prompt token but the first.
    """

    sequence_id: int
    token_ids: tuple[int, ...]
    num_draft_tokens: int
    num_accepted_tokens: int
    has_correction: bool
    finish_reason: str | None
    num_cached_tokens: int = 0
    logprobs: tuple[TokenLogprobs, ...] = ()
    draft_outcomes: tuple[DraftOutcome, ...] = ()
    prompt_logprobs: tuple[TokenLogprobs, ...] = ()


class SequenceAborted(msgspec.Struct, frozen=True, tag=True):
    """Target to daemon, alone or in a StepOutput: one sequence failed and was removed."""

    sequence_id: int
    reason: str


class StepOutput(msgspec.Struct, frozen=True, tag=True):
    """Target to daemon, after every step.

    `draft_end_time` is when the wait for the draft ended. `draft_passes` are those since the previous draft.
    `proposal_count` is the number of sequences that the draft covered, and `drafted_ahead_count` the number of those
    that had been drafted ahead.
    """

    outputs: tuple[SequenceOutput | SequenceAborted, ...]
    start_time: float
    draft_end_time: float
    end_time: float
    target_pass: ForwardPassTiming
    draft_passes: tuple[ForwardPassTiming, ...]
    proposal_count: int
    drafted_ahead_count: int
    draft_overdue: bool


# Between the target and the draft process


class OpenSequence(msgspec.Struct, frozen=True, tag=True):
    """Target to draft process, when a sequence is admitted. `token_ids` are the prompt and the output so far."""

    sequence_id: int
    token_ids: tuple[int, ...]
    sampling_params: SamplingParams
    cache_salt: int
    reference_token_ids: tuple[tuple[int, ...], ...] = ()
    grammar: GrammarSpec | None = None
    client_id: int = 0
    draft_prompt_token_ids: tuple[int, ...] = ()


class CloseSequence(msgspec.Struct, frozen=True, tag=True):
    """Target to draft process: a sequence needs no more drafts."""

    sequence_id: int


class VerifyResult(msgspec.Struct, frozen=True):
    """One sequence's part of a DraftRequest: the outcome of its previous proposal, and the limits on its next.

    `token_ids` were committed since the previous request, starting at `position`. `acceptance_mask` covers the first
    draft tokens of the previous proposal; the others were not verified. The next proposal may have `max_draft_tokens`,
    and the output may grow by `num_remaining_tokens`. `top_tokens` has the target's most probable (token id,
    probability) pairs in its last forward pass: after the root, and then after each token of `acceptance_mask`, but
    none below the children of a rejected token.
    `hidden_states` is for a draft head: (position, state) pairs of committed tokens, see `specd.worker.hidden_states`.
    """

    sequence_id: int
    position: int
    token_ids: tuple[int, ...]
    acceptance_mask: tuple[int, ...]
    max_draft_tokens: int
    num_remaining_tokens: int
    top_tokens: tuple[Sequence[tuple[int, float]], ...] = ()
    hidden_states: tuple[tuple[int, bytes], ...] = ()


class CommitTokens(msgspec.Struct, frozen=True, tag=True):
    """Target to draft process, in a step without a DraftRequest: keep up with the output. There is no response."""

    verify_results: tuple[VerifyResult, ...]


class DraftRequest(msgspec.Struct, frozen=True, tag=True):
    """Target to draft process: propose draft tokens for each of `verify_results`, within `time_limit_seconds`.

    Without `supports_trees`, the target verifies only chains. `costs[n]` is the cost of verifying n draft tokens (see
    `specd.worker.draft_budget`). `seconds_per_token` is the time that one more accepted token saves. `pass_seconds` is
    the minimum time from the response to the next request. `has_idle_cores` is whether the target's model runs on
    a device, so that the draft process does not slow a pass by using the CPU.
    """

    step_id: int
    epoch: int
    verify_results: tuple[VerifyResult, ...]
    supports_trees: bool
    costs: tuple[float, ...]
    seconds_per_token: float
    pass_seconds: float
    time_limit_seconds: float
    has_idle_cores: bool = False


class Proposal(msgspec.Struct, frozen=True):
    """The draft tree of one sequence, in descending order of path probability. A chain is a tree with one branch.

    `parent_indices[i]` is an earlier index into `draft_token_ids`, or ROOT_INDEX for a child of the last committed
    token. `acceptance_probs[i]` is the estimated probability that token i is accepted, given that its parent is.
    `proposers[i]` names the proposer that gave it the highest probability.
    """

    sequence_id: int
    draft_token_ids: tuple[int, ...] = ()
    parent_indices: tuple[int, ...] = ()
    acceptance_probs: tuple[float, ...] = ()
    proposers: tuple[str, ...] = ()


class DraftResponse(msgspec.Struct, frozen=True, tag=True):
    """Draft process to target: the response to the DraftRequest with the same `step_id` and `epoch`.

    `drafted_ahead_count` is the number of sequences that had been drafted ahead when the request arrived.
    `draft_passes` are the draft model's forward passes since the previous response. With `allows_polling`, neither
    model needs the CPU and there are spare cores, so the workers busy-wait for each other.
    """

    step_id: int
    epoch: int
    proposals: tuple[Proposal, ...]
    drafted_ahead_count: int = 0
    draft_passes: tuple[ForwardPassTiming, ...] = ()
    allows_polling: bool = False


Message = (
    LoadTarget
    | LoadDraft
    | CompileRequest
    | CompileResponse
    | LogMessage
    | LoadProgress
    | WorkerReady
    | LoadFailed
    | ConnectDraft
    | ConnectTarget
    | Ping
    | AddRequest
    | CancelSequence
    | SequenceAborted
    | StepOutput
    | OpenSequence
    | CloseSequence
    | CommitTokens
    | DraftRequest
    | DraftResponse
)
