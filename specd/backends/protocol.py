"""The interface between the workers and a backend. This module imports neither NumPy nor torch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import msgspec

from specd.checkpoint.files import Checkpoint
from specd.checkpoint.gguf.checkpoint import open_checkpoint
from specd.models.heads.config import HeadConfig

ROOT_INDEX = -1  # the parent index of a token that directly follows the committed tokens
NUM_TOP_TOKENS = 4  # the maximum length of the result of `LogitsOutput.get_top_tokens`
# A snapshot can also be continued from up to this many tokens before its end. That covers a chat prompt's generation
# header, which the next turn may render differently.
SNAPSHOT_TAIL_TOKENS = 16
MIN_LOGPROB = -9999.0  # finite, so that JSON can represent it
NON_FINITE_LOGITS_MESSAGE = "The model's logits are not finite: its weights are damaged, or overflow."

# Device types.
CPU = "cpu"
CUDA = "cuda"
NEURON = "neuron"
CORE_LABELS = {CPU: "cores", CUDA: "GPU", NEURON: "NeuronCores"}  # for messages, by device type


class Vocabulary(msgspec.Struct, frozen=True):
    """The token ids that the tokenizer defines. A model may have further logits as padding, which are masked."""

    size: int
    masked_token_ids: tuple[int, ...] = ()  # ids below `size` that have no token


class GraphConfig(msgspec.Struct, frozen=True):
    """The static shapes that a model is compiled for, on a device that runs no other shapes."""

    chip: str
    tensor_parallel_size: int
    max_draft_tokens: int  # verified for each sequence in one forward pass; 0 for a model that decodes one token
    greedy_only: bool  # the graphs return the argmax token id, and no logits
    context_buckets: tuple[int, ...]  # the lengths that a prompt is padded to
    token_buckets: tuple[int, ...]  # the KV cache lengths that a decode pass reads; the last is a slot's capacity


class CheckpointReference(msgspec.Struct, frozen=True):
    """The target's checkpoint, for a draft that reads from it."""

    name: str
    path: str

    def open_checkpoint(self) -> Checkpoint:
        return open_checkpoint(self.name, Path(self.path))


class ModelSpec(msgspec.Struct, frozen=True):
    """Everything that a worker needs to load its model. `name` and `path` may contain lone surrogates."""

    backend: str
    name: str
    path: str  # of the checkpoint: its directory, or its GGUF file
    weights: str  # "original", "bf16", "int12", "int8" or "int4"; planning has resolved "auto"
    vocabulary: Vocabulary
    max_context: int
    slot_count: int
    kv_cache_tokens: int  # the capacity of the KV cache, over all slots
    thread_count: int
    device: str = CPU
    graph_config: GraphConfig | None = None
    kv_cache_dtype: str = "auto"  # "auto" for the backend's own type of 16 or 32 bits, or "int8"
    # Of a target with a draft head: each index selects the input of that layer, and the layer count the last output.
    tapped_layers: tuple[int, ...] = ()
    head_target: CheckpointReference | None = None  # set if this is a draft head

    @property
    def checkpoint(self) -> Checkpoint:
        return open_checkpoint(self.name, Path(self.path))

    def list_checkpoints(self) -> list[Checkpoint]:
        """Return the checkpoints that the weights are read from: its own, then for a draft head the target's."""
        return [self.checkpoint, *([self.head_target.open_checkpoint()] if self.head_target else [])]

    @property
    def number_formats(self) -> tuple[str, ...]:
        """The formats that the logits depend on: that of the weights, then that of a quantized KV cache."""
        return (self.weights,) if self.kv_cache_dtype == "auto" else (self.weights, self.kv_cache_dtype)

    def describe_formats(self) -> str:
        """Return `number_formats` for a message, such as "weights int4, KV cache dtype int8"."""
        return ", ".join(map("{} {}".format, ("weights", "KV cache dtype"), self.number_formats))


@dataclass(frozen=True, slots=True)
class BackendLimits:
    """The capacities and capabilities of a loaded backend."""

    slot_count: int
    max_context: int  # a span ends at or before this position
    kv_cache_tokens: int  # the capacity of the KV cache, over all slots
    page_size: int  # a slot allocates KV cache in multiples of this many tokens
    max_batched_tokens: int  # in one forward pass, over all spans
    memory_bound_tokens: int  # a forward pass over this many tokens costs about as much as one over a single token
    vocab_size: int  # every token id is below this
    default_max_draft_tokens: int  # for one sequence, unless the user sets max_draft_tokens
    max_span_tokens: int  # in one span
    supports_trees: bool = True  # otherwise the tokens of a span must form a chain
    supports_prefix_copy: bool = True  # otherwise a cached prefix can be reused only in its own slot
    supports_rollback: bool = True  # otherwise every token of a span is committed, so there is no speculation
    # Set if a slot can be continued only near its end, as it has a recurrent state or has released the pages behind a
    # sliding window. A shorter prefix is then reusable only from a snapshot: a copy of the slot at that length.
    needs_snapshots: bool = False
    # Of a mixture of experts: the fraction of a single token's weights that are in its selected experts, and the
    # fraction of the experts that it selects. Further tokens select others, so a memory-bound pass gets slower.
    expert_weight_fraction: float = 0.0
    selected_expert_fraction: float = 1.0
    # Set if the backend has a dedicated prefill graph, which runs each span that starts at position 0. Such a span
    # is alone in its forward pass, is exempt from the token limits above, and has logits only for its last token.
    # The value is the number of tokens that this graph prefills in the duration of one decode pass.
    prefill_tokens_per_pass: int | None = None
    # Set if the logits of `max_batched_tokens` would take too much memory: the rows of logits in one forward pass.
    # It is exceeded only if the pass has one row for each span.
    max_logits_rows: int | None = None
    # Set if it is below `max_span_tokens`: the nodes of one span's tree, including its root and the computed nodes.
    max_tree_tokens: int | None = None

    def prefers_full_prefill(self, num_computed_tokens: int, num_tokens: int) -> bool:
        """Return whether to prefill all `num_tokens` in the prefill graph rather than extend the cached prefix."""
        if self.prefill_tokens_per_pass is None:
            return False
        if not num_computed_tokens:
            return True
        extend_pass_count = -(-(num_tokens - num_computed_tokens) // self.max_span_tokens)
        return extend_pass_count > self._estimate_prefill_passes(num_tokens)

    @property
    def max_latency_ratio(self) -> int:
        """The approximate latency of the slowest forward pass, as a multiple of that of a single-token pass."""
        if self.prefill_tokens_per_pass is None:
            return 16
        return 16 + 4 * self._estimate_prefill_passes(self.max_context)

    def _estimate_prefill_passes(self, num_tokens: int) -> int:
        """Return the latency of the prefill graph on `num_tokens`, in decode passes."""
        return 1 + -(-num_tokens // (self.prefill_tokens_per_pass or 1))


@dataclass(frozen=True, slots=True)
class Span:
    """Tokens to write into `slot` from position `start`. They replace all that it holds from there on."""

    slot: int
    start: int
    token_ids: Sequence[int]
    parent_indices: Sequence[int] | None = None  # each an earlier index into token_ids, or ROOT_INDEX; None for a chain
    num_logits: int = 1  # logits are computed for this many last tokens
    num_computed_tokens: int = 0  # earlier passes wrote this many first tokens of the tree, which are not run again
    # The slot is not rolled back below this length afterwards. By default, a chain is committed and a tree is not.
    commit_length: int | None = None
    hidden_states: Any = None  # for a HeadBackend: an array with rows for the first scheduled tokens
    # Given the vocabulary size, returns a SelectionQuery or None for each of the last rows of logits. A backend with a
    # TokenSelector calls it while the device runs the pass, and returns the results with the pass's own.
    list_queries: Callable[[int], Sequence[Any]] | None = field(default=None, compare=False, repr=False)

    @property
    def num_scheduled_tokens(self) -> int:
        return len(self.token_ids) - self.num_computed_tokens

    def get_commit_length(self) -> int:
        if self.commit_length is not None:
            return self.commit_length
        return self.start + (len(self.token_ids) if self.parent_indices is None else 0)


class TokenLogprobs(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """The log-probability of one token, which is at least MIN_LOGPROB. The most probable token has `rank` 1.

    `top_logprobs` holds (token id, logprob) pairs of unmasked tokens, by rank. In a tie, the lower id ranks first.
    """

    logprob: float
    rank: int
    top_logprobs: tuple[tuple[int, float], ...]


class LogitsOutput(Protocol):
    """The logits of one forward pass: `num_logits` rows for each span, in order. It is valid until the next pass.

    Every method raises FloatingPointError if `row` has no finite maximum.
    """

    @property
    def scanner(self) -> Any:
        """The operations with which to sample: a LogitsScanner on the host, or a TokenSelector on a device."""

    def get_argmax(self, row: int) -> int:
        """Return the token id with the highest logit, and the lowest id in a tie."""

    def get_top_tokens(self, row: int) -> list[tuple[int, float]]:
        """Return up to NUM_TOP_TOKENS pairs of token id and probability at temperature 1, the most probable first."""

    def get_logits(self, row: int) -> Any:
        """Return the logits as a float32 NumPy array of shape [vocab_size]."""


class ForwardOutput(LogitsOutput, Protocol):
    """The logits as a backend returns them, which also give log-probabilities without being copied from the device."""

    def compute_logprobs(self, first_row: int, token_ids: Sequence[int], top_count: int) -> list[TokenLogprobs]:
        """Return the log-probability of each `token_ids[i]` in row `first_row + i`, with its `top_count` top tokens."""


class Backend(Protocol):
    """A loaded model and its KV cache, which is divided into slots that each hold one sequence."""

    limits: BackendLimits

    def forward(self, spans: Sequence[Span]) -> ForwardOutput:
        """Run one forward pass over `spans`.

        The caller ensures that each slot appears at most once and that `can_allocate(spans)` holds. The backend asserts
        that every span ends within `limits.max_context`.
        """

    def can_allocate(self, spans: Sequence[Span]) -> bool:
        """Return whether the KV cache has the capacity for a forward pass over `spans`."""

    def get_reusable_length(self, slot: int, num_tokens: int) -> int:
        """Return the length of the longest prefix of `slot`, up to `num_tokens`, after which a span can start."""

    def copy_prefix(self, source_slot: int, slot: int, num_tokens: int) -> None:
        """Make `slot` hold exactly the first `num_tokens` tokens of `source_slot`, which may be the same slot.

        `num_tokens` is a result of `get_reusable_length`.
        """

    def compact_tree(self, slot: int, start: int, node_indices: Sequence[int]) -> None:
        """Make the KV cache of `node_indices`, ascending indices into the tree written at `start`, contiguous."""

    def free_slot(self, slot: int) -> None:
        """Free the KV cache of `slot`."""

    def close(self) -> None:
        """Stop the backend's threads."""


class HiddenStateBackend(Backend, Protocol):
    """A target with `ModelSpec.tapped_layers`, or a draft head."""

    def get_hidden_states(self) -> Any:
        """Return rows of the last forward pass, which are valid until the next.

        A target has a row for each scheduled token: the concatenation of its tapped layers. They may be on a device, so
        index the result once, with a list of rows, which gives a float32 or bfloat16 array. An autoregressive head
        returns a float32 array with a row for each row of logits: the input state of that token's children.
        """


class HeadBackend(HiddenStateBackend, Protocol):
    """A draft head, which reads `Span.hidden_states`. Its logits are indexed by the target's token ids.

    An autoregressive head pairs each token with a state: the target's at the previous position, or its own at the
    token's parent, or zeros if the span has none. A token without logits costs only its keys and values.

    A block head's span is a chain. Its first tokens have states, and only extend the KV cache; their ids are ignored.
    Any others are the block, which is not committed by default.
    """

    config: HeadConfig

    def project_states(self, tapped_states: Any) -> Any:
        """Return a new array for `Span.hidden_states`, from any number of rows of the target's hidden states."""

    def add_markov_term(self, rows: Sequence[int], previous_token_ids: Sequence[int]) -> LogitsOutput:
        """Return the logits `rows` of the last forward pass, each plus the bias of the token before its position.

        It requires `config.block.markov`. The result is valid until the next call, and the pass's logits stay valid.
        """
