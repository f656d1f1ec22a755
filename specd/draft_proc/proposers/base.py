"""The protocols of proposers.

A proposer is a source of draft tokens beside lookup. The draft process creates one instance of each entry in
`registry`, which serves all sequences. A proposer subclasses `NodeProposer` or `BatchedProposer`, and inherits the
optional methods. It cannot change the output, so it need only give a useful `Prior` for each token.
"""

import time
from abc import abstractmethod
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from specd.backends.pipelining import PipelinedBackend
from specd.backends.protocol import Backend, HeadBackend
from specd.draft_proc.calibration import Prior
from specd.draft_proc.translation.vocabulary_map import VocabularyMap
from specd.draft_proc.tree import DraftNode, DraftTree
from specd.ipc.messages import DraftRequest, OpenSequence, ProposerConfig


@dataclass(frozen=True, slots=True)
class ProposerContext:
    """The settings and resources of the draft process, from which each proposer is created."""

    config: ProposerConfig
    backend: Backend | None = None  # of the draft model, if there is one
    warm_pass_seconds: float = 0.0  # the latency of a forward pass of `backend`, measured when it was loaded
    truncates_prompt: bool = False  # prefill on `backend` delays the output, so it skips the middle of a long prompt
    clock: Callable[[], float] = time.monotonic  # the source of all times and deadlines, in seconds
    vocabulary_map: VocabularyMap | None = None  # set if the draft model has another tokenizer
    head_backend: HeadBackend | None = None  # of the draft head, in place of `backend`
    pipelined_backend: PipelinedBackend | None = None  # `backend` again, if it can launch a pass without waiting


class Proposer(Protocol):
    """What both kinds of proposer have in common."""

    def open_sequence(self, tree: DraftTree, message: OpenSequence) -> None:
        """Create the state for `tree.sequence_id`. `message` holds its tokens, references and sampling parameters.

        Only sequences with the same `message.cache_salt` may share tokens, or one client could detect another's text.
        """
        return

    def close_sequence(self, tree: DraftTree) -> None:
        """Free the state for `tree.sequence_id`."""
        return

    def begin_request(self, request: DraftRequest) -> None:
        """Prepare for `request`: a node proposer before its tokens are committed, and a batched proposer after."""
        return

    def run_deferred_updates(self) -> None:
        """Do what the last response did not have to wait for. The target is running its forward pass."""
        return


@runtime_checkable
class NodeProposer(Proposer, Protocol):
    """A proposer that takes microseconds, and is called for every node that a traversal of the tree reaches."""

    @abstractmethod
    def propose_tokens(self, tree: DraftTree, node: DraftNode) -> Collection[int]:
        """Return distinct, non-negative ids of the tokens that may follow `node`, the most probable first.

        It is called once for each node, for a parent before its children, and again if the node becomes the root
        without having been expanded. `tree.get_last_token_ids` gives the text up to `node`, and
        `node.proposer_states[self]` may keep any value for later calls.
        """

    @abstractmethod
    def compute_prior(self, tree: DraftTree, node: DraftNode, token_id: int, rank: int) -> Prior:
        """Return the prior of a `token_id` that was proposed for `node`, and that the sequence's grammar allows.

        `rank` is its index among those tokens.
        """

    def commit_token(self, tree: DraftTree, node: DraftNode, token_id: int) -> None:
        """Record that `token_id` follows `node` in the output.

        It is called for each token after those of `open_sequence`, in order. A sequence's last tokens are not reported.
        """
        return

    def record_top_tokens(self, tree: DraftTree, node: DraftNode, top_tokens: Sequence[tuple[int, float]]) -> None:
        """Record the target's most probable (token id, probability) pairs after `node`, whether accepted or not.

        It is called for the root and the draft tokens of a forward pass, down to the children of the rejected ones,
        before the tokens of that pass are committed.
        """
        return


@runtime_checkable
class BatchedProposer(Proposer, Protocol):
    """A proposer that takes milliseconds, and so runs timed steps, each on nodes of its choice from all trees.

    A step selects nodes with `DraftTree.iterate_best_first`, and adds their children with `DraftTree.expand_node`.
    """

    def commit_path(self, tree: DraftTree, path: Sequence[DraftNode]) -> None:
        """Record that the root of `tree` has moved from `path[0]` to `path[-1]`."""
        return

    @abstractmethod
    def try_step(self, request: DraftRequest, min_path_prob: float, deadline: float) -> bool:
        """Run one step if its expected gain exceeds its cost and it ends before `deadline`. Return whether it ran.

        The target verifies a further draft token only if its path probability exceeds `min_path_prob`. The worker calls
        this until it returns False, so a step may be completed by the next call.
        """

    def try_step_ahead(self, deadline: float) -> bool:
        """Run one step while the target verifies, until about `deadline`. Return whether it ran."""
        return False
