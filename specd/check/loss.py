"""The subprocess that measures quantization loss over the full vocabulary. It reads and writes JSON."""

import json
import sys

import numpy as np

from specd.backends.loader import load_backend
from specd.check.scoring import iterate_logprobs, load_original_weights, read_scoring_request
from specd.errors import Error
from specd.utils.progress import ignore_stage_progress


def main() -> None:
    spec, passages = read_scoring_request()
    try:
        original_backend = load_original_weights(spec)
        quantized_backend = load_backend(spec, ignore_stage_progress)
    except Error as error:
        sys.exit(str(error))
    kl_divergences = []
    top1_matches = []
    for token_ids, first_index in passages:
        original_rows = iterate_logprobs(original_backend, token_ids, first_index)
        quantized_rows = iterate_logprobs(quantized_backend, token_ids, first_index)
        for original, quantized in zip(original_rows, quantized_rows, strict=True):
            kl_divergences.append(np.exp(original) @ (original - quantized))
            top1_matches.append(original.argmax() == quantized.argmax())
    loss = {
        "token_count": len(top1_matches),
        "kl_divergence": np.mean(kl_divergences),
        "top1_agreement": np.mean(top1_matches),
    }
    json.dump(loss, sys.stdout)


if __name__ == "__main__":
    main()
