"""The subprocess that tests a quantized cpu deployment against its original weights. It reads and writes JSON.

The original weights are memory-mapped and used only for prefill, so they need not fit in memory.
"""

import json
import sys
from collections.abc import Sequence
from contextlib import closing
from dataclasses import asdict

import numpy as np

from specd.backends.protocol import Backend
from specd.check.golden import TOP_LOGPROB_COUNT, TopLogprobs
from specd.check.matrices import measure_matrix_errors
from specd.check.scoring import iterate_logprobs, load_original_weights, read_scoring_request
from specd.errors import Error


def compute_top_logprobs(backend: Backend, token_ids: Sequence[int], first_index: int) -> list[TopLogprobs]:
    """Return the top log-probabilities for each position of `token_ids` from `first_index` on."""
    return [
        {int(token_id): float(row[token_id]) for token_id in np.argsort(-row, kind="stable")[:TOP_LOGPROB_COUNT]}
        for row in iterate_logprobs(backend, token_ids, first_index)
    ]


def main() -> None:
    spec, passages = read_scoring_request()
    try:
        matrices = [asdict(matrix) for matrix in measure_matrix_errors(spec)]
        top_logprobs = []
        if passages:
            with closing(load_original_weights(spec)) as backend:
                top_logprobs = [compute_top_logprobs(backend, *passage) for passage in passages]
    except Error as error:
        sys.exit(str(error))
    json.dump({"matrices": matrices, "logprobs": top_logprobs}, sys.stdout)


if __name__ == "__main__":
    main()
