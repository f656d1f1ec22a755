"""The interface of a backend whose forward passes run on a device while the host continues."""

from collections.abc import Sequence
from typing import Protocol, runtime_checkable

from specd.backends.protocol import NUM_TOP_TOKENS, ForwardOutput, Span

MAX_PENDING_PASSES = 2


class PendingPass(Protocol):
    def wait(self) -> ForwardOutput:
        """Return the output once this pass has ended, even if a later one is still running.

        Once the next pass is launched, only its top tokens are valid, and those until the launch after that.
        """


@runtime_checkable
class PipelinedBackend(Protocol):
    """What a `Backend` may also implement. Its other methods then take effect in order with the pending passes."""

    def launch_forward(self, spans: Sequence[Span]) -> PendingPass:
        """Start the pass of `Backend.forward`, and return without waiting. At most MAX_PENDING_PASSES may be pending.

        A scheduled token id may be a result of `encode_token_reference`.
        """


def encode_token_reference(row: int, rank: int) -> int:
    """Return the negative token id that stands for the top token of `rank` in logits `row` of the previous pass.

    That is the token which `Sampler.predict_top_tokens` returns at index `rank`, or any token if it returns fewer.
    """
    return -1 - (row * NUM_TOP_TOKENS + rank)


def decode_token_reference(token_id: int) -> tuple[int, int]:
    """Return the row and the rank that the negative `token_id` refers to."""
    return divmod(-1 - token_id, NUM_TOP_TOKENS)
