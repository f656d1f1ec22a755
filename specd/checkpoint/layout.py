"""Rejects models that are not complete checkpoints in a supported format, given their file names and config.json."""

from pathlib import Path

from specd.checkpoint.draft_heads import KIND_DESCRIPTIONS, describe_unsupported_head, find_head_kind
from specd.checkpoint.files import SHARD_INDEX, SINGLE_FILE, Checkpoint
from specd.errors import ModelError

# By the file name pattern that identifies each layout: the rejection, which follows the model's name.
UNSUPPORTED_LAYOUTS = {
    "adapter_config.json": "is a LoRA adapter. Merge it into its base model first",
    "*.gguf": "has GGUF files, and no complete safetensors model. Name a file, or a quantization as in ORG/REPO:Q4_K_M",
    "consolidated*.safetensors": "has only weights in Mistral's own format. Use a copy in transformers' format",
    "pytorch_model*.bin": "has only pickled weights, which can run code. Convert them to safetensors",
}


def validate_has_config(name: str, files: list[str]) -> None:
    """Raise ModelError unless config.json is among the `files` of the model `name`."""
    if "config.json" not in files:
        _reject_unsupported_layouts(name, files)
        raise ModelError(f"{name} has no config.json. Provide a safetensors model or a GGUF file.")


def validate_complete_model(checkpoint: Checkpoint, files: list[str]) -> None:
    """Raise ModelError if `checkpoint` is an unsupported draft head, or if a weight file is not among `files`."""
    has_tokenizer = any(file.startswith("tokenizer") for file in files)
    if description := describe_unsupported_head(checkpoint.config, has_tokenizer):
        raise ModelError(
            f"{checkpoint.name} looks like {description}, which specd cannot run. Draft with an EAGLE-3, DFlash or "
            "DSpark head, with a small model, or with lookup."
        )
    if SINGLE_FILE not in files and SHARD_INDEX not in files and not checkpoint.is_pickled:
        _reject_unsupported_layouts(checkpoint.name, files)
    for file in checkpoint.list_weight_files():
        if file not in files:
            raise ModelError(f"{checkpoint.name} lacks its weight file {file}.")


def validate_not_draft_head(checkpoint: Checkpoint) -> None:
    if kind := find_head_kind(checkpoint.config):
        raise ModelError(
            f"{checkpoint.name} is {KIND_DESCRIPTIONS[kind]} head, not a complete model. Pass it as --draft, with the "
            "model that it was trained for as --target."
        )


def _reject_unsupported_layouts(name: str, files: list[str]) -> None:
    for pattern, rejection in UNSUPPORTED_LAYOUTS.items():
        if any(Path(file).match(pattern) for file in files):
            raise ModelError(f"{name} {rejection}.")
