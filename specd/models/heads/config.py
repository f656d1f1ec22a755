"""The description of a draft head as data. Its layers are those of any model, with attention as their mixer."""

from collections.abc import Iterator
from dataclasses import dataclass

from specd.models.config import LinearConfig, ModelConfig, NormConfig, iterate_views
from specd.models.tensor_view import TensorView

TARGET_PREFIX = "target:"  # starts the name of a tensor that the head reads from the target's checkpoint
STATE_CACHE_BYTES = 128 << 20  # the draft process's limit for the target's hidden states


@dataclass(frozen=True, slots=True)
class ProjectionConfig:
    """Turns the concatenated tapped layers of a token into the head's state: `output_norm(linear(input_norms(x)))`."""

    input_size: int
    input_norms: tuple[NormConfig, ...] = ()  # one for each of equal parts of the input
    linear: LinearConfig | None = None
    output_norm: NormConfig | None = None


@dataclass(frozen=True, slots=True)
class AutoregressiveConfig:
    """The input of a head with one layer, which is the pair `[embedding_norm(token), state_norm(state)]`.

    With `fusion`, its product with the pair enters an ordinary layer. Otherwise the pair is the input of the attention,
    and the residual stream starts as the state.
    """

    embedding_norm: NormConfig
    state_norm: NormConfig
    fusion: LinearConfig | None = None
    normalizes_residual: bool = False  # the residual stream starts as `state_norm(state)`
    normalizes_output: bool = False  # the next state is taken after the final norm


@dataclass(frozen=True, slots=True)
class MarkovConfig:
    """A low-rank bias on the logits of a draft token: `projection(embeddings[parent token])`."""

    embeddings: TensorView
    projection: LinearConfig


@dataclass(frozen=True, slots=True)
class BlockConfig:
    """The input of a head that predicts several positions in one pass: the newest token, then mask tokens.

    These also attend to earlier positions, whose keys and values every layer computes directly from their states.
    """

    size: int
    mask_token_id: int
    # `size` if each row predicts the token after its position, or `size - 1` if each mask predicts the one at its own.
    draft_token_count: int
    bidirectional_layers: frozenset[int]  # those in which a row also attends to the later rows of the block
    markov: MarkovConfig | None = None


@dataclass(frozen=True, slots=True)
class HeadConfig:
    """A draft head. Exactly one of `autoregressive` and `block` is set."""

    kind: str  # "mtp", "eagle3", "dflash" or "dspark"
    tapped_layers: tuple[int, ...]  # as in ModelSpec
    projection: ProjectionConfig
    decoder: ModelConfig  # its `vocab_size` is the target's, and its `lm_head` may have fewer outputs
    token_offsets: TensorView | None = None  # if set, output i of `lm_head` is the token `i + token_offsets[i]`
    autoregressive: AutoregressiveConfig | None = None
    block: BlockConfig | None = None

    def iterate_tensors(self) -> Iterator[tuple[str, tuple[int, ...]]]:
        """Yield the name and the stored shape of each tensor that the head needs, possibly more than once."""
        return ((view.name, view.stored_shape) for view in iterate_views(self))
