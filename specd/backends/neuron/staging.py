"""Presents a checkpoint in the form that the Neuron libraries read correctly."""

import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from specd.backends.protocol import ModelSpec
from specd.checkpoint.files import SHARD_INDEX, SINGLE_FILE
from specd.checkpoint.readers import open_tensors
from specd.errors import ModelError
from specd.models.hf_config import has_tied_embeddings
from specd.models.rope import convert_to_legacy_rope, get_rope_theta


def get_compute_precision(spec: ModelSpec) -> str:
    """Return the precision that the model computes in, and that int8 weights are dequantized to."""
    return "bf16" if spec.weights == "bf16" else open_tensors(spec.checkpoint).precision


@contextmanager
def stage_checkpoint(spec: ModelSpec) -> Iterator[str]:
    """Yield a temporary directory with links to the weight files and the result of `make_staged_config`."""
    checkpoint = spec.checkpoint
    staged_config = make_staged_config(spec)
    files = checkpoint.list_weight_files()
    if files != [SINGLE_FILE]:
        files = [*files, SHARD_INDEX]
    with tempfile.TemporaryDirectory(prefix="specd-model-") as staged_directory:
        Path(staged_directory, "config.json").write_text(json.dumps(staged_config))
        for file in files:
            Path(staged_directory, file).symlink_to(checkpoint.directory / file)
        yield staged_directory


def make_staged_config(spec: ModelSpec) -> dict[str, Any]:
    """Return the model's config for transformers 4. Raise ModelError if the model has no output layer.

    That version ignores `rope_parameters`, so the libraries would use the default rope_theta.
    """
    checkpoint = spec.checkpoint
    staged_config = convert_to_legacy_rope(checkpoint.config)
    staged_config.pop("auto_map", None)
    staged_config["pad_token_id"] = 0  # NxD pads prompts with it, and some configs have -1
    if "lm_head.weight" in open_tensors(checkpoint):  # a stored lm_head takes precedence over the config
        staged_config["tie_word_embeddings"] = False
    elif not has_tied_embeddings(checkpoint.config):
        raise ModelError(f"The weights of {spec.name} lack the tensor lm_head.weight.")
    return staged_config


def validate_rope_theta(spec: ModelSpec, library_config: Any) -> None:
    """Raise ModelError if `library_config`, which the library parsed from the staged config, has another rope_theta."""
    expected_theta = get_rope_theta(spec.checkpoint.config)
    actual_theta = getattr(library_config, "rope_theta", expected_theta)
    if expected_theta and actual_theta != expected_theta:
        raise ModelError(
            f"The Neuron library read the rope_theta of {spec.name} as {actual_theta}, but config.json has "
            f"{expected_theta}. Install a version of transformers below 5."
        )
