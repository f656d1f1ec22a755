"""The kinds of draft heads. `checkpoint/draft_heads.py` tells them apart by their configs."""

import re
from collections.abc import Container

from specd.checkpoint.draft_heads import DFLASH, DSPARK, EAGLE3, find_head_kind
from specd.checkpoint.files import Checkpoint
from specd.checkpoint.quantized.config import parse_quantization_config
from specd.checkpoint.source import CheckpointSource
from specd.checkpoint.tensor_names import list_stored_tensors
from specd.models.heads import dflash, eagle3, mtp
from specd.models.heads.config import HeadConfig
from specd.models.hf_config import find_model_type, reject_on_config_error, translate_config_errors
from specd.models.registry import get_text_model_config, read_model_config

PARSERS = {EAGLE3: eagle3.parse_config, DFLASH: dflash.parse_config, DSPARK: dflash.parse_config}


def is_draft_head(checkpoint: Checkpoint) -> bool:
    """Return whether `checkpoint` is a supported head and nothing else. Resolving a model rejects the other heads."""
    return find_head_kind(checkpoint.config) is not None


def has_mtp_layers(checkpoint: Checkpoint, source: CheckpointSource | None = None) -> bool:
    """Return whether the model stores an MTP head. Pass its `source` if its weights may not be downloaded yet.

    The config cannot tell, since transformers saves a fine-tuned model with the key but without the tensors.
    """
    with translate_config_errors("cpu", checkpoint):
        if find_model_type(get_text_model_config(checkpoint.config)) not in mtp.FAMILIES:
            return False
    return any(re.fullmatch(mtp.FUSION_PATTERN, name) for name in list_stored_tensors(checkpoint, source))


def read_head_config(
    head: Checkpoint, target: Checkpoint, tensor_names: Container[str] = (), target_tensor_names: Container[str] = ()
) -> HeadConfig:
    """Return the description of `head`, which for MTP is the same model as `target`. Raise ModelError if it cannot run.

    To read tensors through the result, pass the names in both checkpoints, which tell the layouts apart.
    """
    target_config = read_model_config(target, "cpu", target_tensor_names)
    kind = find_head_kind(head.config)
    with reject_on_config_error(head, f"The head {head.name} cannot draft for {target.name}"):
        if kind is None:
            return mtp.parse_config(get_text_model_config(head.config), target_config, tensor_names)
        parse_quantization_config(head.config)
        return PARSERS[kind](head.config, target_config, tensor_names)
