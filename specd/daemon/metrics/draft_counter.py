"""Counts the outcomes of draft tokens by depth and by proposer. docs/bench.md defines the counts."""

from collections.abc import Sequence

from specd.api.results import DraftCounts, Stats
from specd.ipc.messages import ACCEPTED, NOT_VERIFIED, DraftOutcome

# The names come from the draft process and become Prometheus labels, so their number is bounded.
MAX_PROPOSER_COUNT = 16
OTHER_PROPOSER = "other"


class DraftCounter:
    """The totals over all requests. `by_depth` starts at depth 1."""

    def __init__(self) -> None:
        self.by_depth = [DraftCounts()]
        self.by_proposer: dict[str, DraftCounts] = {}

    def record_outcomes(self, request_stats: Stats, outcomes: Sequence[DraftOutcome], num_output_tokens: int) -> None:
        """Count the draft of one sequence in one step, in `request_stats` and in the totals.

        A draft token that is deeper than `num_output_tokens` follows a stop string, so it counts only as drafted.
        """
        attempted_depths = set()
        attempted_pairs = set()  # (depth, proposer)
        for depth, proposer, outcome in outcomes:
            depth_counts = (_get_at_depth(self.by_depth, depth), _get_at_depth(request_stats.drafts_by_depth, depth))
            proposer_counts = self._get_proposer_counts(request_stats, proposer)
            for counts in depth_counts + proposer_counts:
                counts.drafted += 1
            if outcome == NOT_VERIFIED or depth > num_output_tokens:
                continue
            for counts in depth_counts:
                counts.attempts += depth not in attempted_depths
                counts.accepted += outcome == ACCEPTED
            for counts in proposer_counts:
                counts.attempts += (depth, proposer) not in attempted_pairs
                counts.accepted += outcome == ACCEPTED
            attempted_depths.add(depth)
            attempted_pairs.add((depth, proposer))

    def _get_proposer_counts(self, request_stats: Stats, proposer: str) -> tuple[DraftCounts, DraftCounts]:
        """Return the total counts of `proposer`, and those in `request_stats`."""
        if proposer not in request_stats.drafts_by_proposer:
            if proposer not in self.by_proposer and len(self.by_proposer) >= MAX_PROPOSER_COUNT:
                proposer = OTHER_PROPOSER
            request_stats.drafts_by_proposer.setdefault(proposer, DraftCounts())
        if proposer not in self.by_proposer:
            self.by_proposer[proposer] = DraftCounts()
        return self.by_proposer[proposer], request_stats.drafts_by_proposer[proposer]


def _get_at_depth(counts_by_depth: list[DraftCounts], depth: int) -> DraftCounts:
    while len(counts_by_depth) < depth:
        counts_by_depth.append(DraftCounts())
    return counts_by_depth[depth - 1]
