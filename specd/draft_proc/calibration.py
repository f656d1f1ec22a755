"""Calibrates the acceptance probabilities of all proposers against the target's results, to make them comparable."""

from collections.abc import Hashable
from dataclasses import dataclass

from specd.draft_proc.kernels.calibration import Calibration
from specd.draft_proc.kernels.calibration import compute_logit as compute_logit
from specd.draft_proc.kernels.lookup import BUCKET_NAMES


@dataclass(slots=True)
class Prior:
    """A proposer's uncalibrated `logit` of the probability that a draft token is accepted, given that its parent is.

    Draft tokens with the same `bucket` are assumed to have the same error in `logit`. All proposers share the buckets,
    so a bucket starts with the name of its proposer.
    """

    bucket: tuple[Hashable, ...]
    logit: float


class AcceptanceCalibrator:
    """Holds the buckets of all trees, whose kernels learn for each the correction to add to the logit of a prior."""

    def __init__(self) -> None:
        self.proposer_names = list(BUCKET_NAMES)  # by bucket index
        self.calibration = Calibration()
        self.calibration.buckets.reset(len(BUCKET_NAMES))
        self._indices: dict[Hashable, int] = {}

    def get_bucket_index(self, bucket: tuple[Hashable, ...]) -> int:
        """Return the index of `bucket`, which is added if it is new."""
        index = self._indices.get(bucket)
        if index is None:
            index = self._indices[bucket] = len(self.proposer_names)
            self.proposer_names.append(str(bucket[0]))
            self.calibration.buckets.reserve(index + 1)
            self.calibration.buckets.length = index + 1
        return index
