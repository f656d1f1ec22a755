"""The rule for how many draft tokens to verify. The target applies it, and the draft process predicts its result.

A draft token's path probability is the probability that it and all its ancestors are accepted, which is the expected
number of output tokens that it adds. `costs[n]` is the latency of verifying n draft tokens, measured in the output
tokens that the same time yields at the current rate. Maximizing the summed path probabilities minus the cost maximizes
the tokens per second of the whole batch.
"""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class DraftBudget:
    """What draft tokens cost and save in one step."""

    costs: tuple[float, ...]  # by number of draft tokens in the batch, from 0
    seconds_per_token: float  # the time that one more accepted token saves
    pass_seconds: float  # the latency of the target's forward pass without draft tokens


def choose_num_draft_tokens(path_probs: Sequence[float], costs: Sequence[float]) -> int:
    """Return the n that maximizes `sum(path_probs[:n]) - costs[n]`. `path_probs` is sorted in descending order."""
    best_count = 0
    best_net_gain = 0.0
    gain = 0.0
    for count, path_prob in enumerate(path_probs[: len(costs) - 1], 1):
        gain += path_prob
        net_gain = gain - costs[count]
        if net_gain > best_net_gain:
            best_count = count
            best_net_gain = net_gain
    return best_count


def compute_min_path_prob(path_probs: Sequence[float], costs: Sequence[float]) -> float:
    """Return the path probability that one more draft token needs to be verified.

    It must either exceed the cost of one more token in the pass, or displace the last one chosen from `path_probs`.
    """
    count = choose_num_draft_tokens(path_probs, costs)
    marginal_cost = costs[count + 1] - costs[count] if count + 1 < len(costs) else 1.0
    return min(marginal_cost, path_probs[count - 1]) if count else marginal_cost
