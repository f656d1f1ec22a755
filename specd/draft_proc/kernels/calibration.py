"""A logistic regression for each bucket of draft tokens, which corrects the logits of their priors."""

import math

from specd.backends.jit.declarations import library_function
from specd.backends.jit.structs import HeapList, Struct, native_struct

# Weights are in units of Fisher information, to which one outcome at probability 0.5 adds 0.25.
INITIAL_WEIGHT = 1.5
MAX_WEIGHT = 25.0  # bounded, so that a correction can follow a change in the acceptance rate
MAX_LOGIT = 6.0


@native_struct
class Bucket(Struct):
    correction: float
    weight: float  # 0 before the first outcome


@native_struct
class Calibration(Struct):
    buckets: HeapList[Bucket]


@native_struct
class Candidate(Struct):
    """A proposed token with its prior."""

    token_id: int
    bucket_index: int
    logit: float


@library_function
def calibrate_logit(bucket: Bucket, logit: float) -> float:
    """Return the acceptance probability of a token whose prior has `logit`."""
    logit += bucket.correction
    return 1 / (1 + math.exp(-logit if logit < MAX_LOGIT else -MAX_LOGIT))


@library_function
def update_bucket(bucket: Bucket, prob: float, is_accepted: bool) -> None:
    """Apply one Newton step, for a token whose estimated acceptance probability was `prob`."""
    bucket.weight = min(MAX_WEIGHT, max(INITIAL_WEIGHT, bucket.weight) + prob * (1 - prob))
    bucket.correction += (is_accepted - prob) / bucket.weight


def compute_logit(prob: float) -> float:
    """Return the logit of `prob`, smoothed so that it is finite at 0 and 1."""
    return math.log((prob + 1e-4) / (1 - prob + 1e-4))


compute_native_logit = library_function(compute_logit)
