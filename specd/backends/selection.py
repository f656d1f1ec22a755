"""What `specd.sampling` asks of a backend whose logits stay on a device. The sampling rules arrive here as data."""

import math
from collections.abc import Mapping
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

TopTokens = list[tuple[int, float]]  # pairs of token id and probability, the most probable first

MIN_TEMPERATURE = 1e-20  # a divisor is raised to this


class Adjustments(NamedTuple):
    """The logit of each of the distinct `token_ids` is divided by its factor if positive, and otherwise multiplied.

    Then its offset is added, which is -inf for a banned token.
    """

    token_ids: NDArray[np.intp]
    factors: NDArray[np.float32]
    offsets: NDArray[np.float32]


class Distribution(NamedTuple):
    """The fields of `SamplingParams` that act on the adjusted logits."""

    temperature: float
    top_k: int
    top_p: float
    min_p: float
    seed: int

    @property
    def has_filters(self) -> bool:
        return bool(self.temperature and (self.top_k or self.top_p < 1 or self.min_p))

    @property
    def min_p_offset(self) -> float:
        """The lowest logit that passes min-p, relative to the maximum."""
        return self.temperature * math.log(self.min_p) if self.min_p else -math.inf


class SelectionQuery(NamedTuple):
    """Selects the token at `position` from one row of logits."""

    distribution: Distribution
    position: int
    shared_adjustments: Adjustments | None = None  # the same object for all rows of a sequence
    row_adjustments: Adjustments | None = None  # these replace the shared ones of the same tokens
    allowed_mask: NDArray[np.bool_] | None = None  # by token id
    # The id that this query and the noise use for each of the model's token ids. The result has the model's ids.
    mapped_ids: NDArray[np.int64] | None = None


class TokenSelector(Protocol):
    """The `scanner` of a LogitsOutput on a device.

    A query's result is the sampled token, and then the tokens with the next highest scores, each with its softmax over
    the scores. It is empty if the query leaves no token. Like a LogitsOutput, it raises FloatingPointError.
    """

    @property
    def vocab_size(self) -> int: ...

    def get_prefetched(self, row: int) -> tuple[SelectionQuery, TopTokens] | None:
        """Return the query and result of `row`, if it had one from `Span.list_queries` or `prefetch_rows`."""

    def prefetch_rows(self, queries: Mapping[int, SelectionQuery]) -> None:
        """Run `queries`, which are by row, in one round trip to the device."""

    def select_tokens(self, row: int, query: SelectionQuery) -> TopTokens:
        """Return the result of `query`, which takes a round trip of its own."""
