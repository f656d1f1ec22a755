"""The small models that `--draft auto` knows, each from the publisher of the targets that it drafts for."""

import math
from dataclasses import dataclass

from specd.backends.native.array_sources import MatrixSource, iterate_streamed_sources
from specd.checkpoint.files import Checkpoint
from specd.errors import ModelError
from specd.models.config import ModelConfig
from specd.models.hf_config import find_model_type, get_text_config
from specd.models.registry import read_model_config
from specd.utils.formatting import format_parameter_count

MIN_SIZE_RATIO = 5  # of the target's active parameters to the draft's
VOCAB_SIZE_TOLERANCE = 512  # sizes differ by padding, and by the tokens that a fine-tuned model adds


@dataclass(frozen=True, slots=True)
class KnownDraft:
    name: str
    parameter_count: float  # as `count_active_parameters` counts them
    # The remaining fields describe its targets.
    family: str
    model_types: tuple[str, ...]  # of the text model, without the suffix "_text"
    vocab_size: int
    max_hidden_size: float = math.inf  # set if other families have the same type and vocabulary size
    name_part: str = ""  # set if only the name distinguishes the family from that of a later entry


# The first entry that matches a target and is small enough applies.
KNOWN_DRAFTS = (
    KnownDraft("HuggingFaceTB/SmolLM2-135M-Instruct", 135e6, "SmolLM2", ("llama",), 49_152, max_hidden_size=2048),
    KnownDraft("HuggingFaceTB/SmolLM2-135M-Instruct", 135e6, "SmolLM3", ("smollm3",), 128_256),
    KnownDraft("meta-llama/Llama-3.2-1B-Instruct", 1.24e9, "Llama 3", ("llama",), 128_256),
    KnownDraft("Qwen/Qwen2.5-Coder-0.5B-Instruct", 494e6, "Qwen2.5-Coder", ("qwen2",), 151_936, name_part="coder"),
    KnownDraft("Qwen/Qwen2.5-0.5B-Instruct", 494e6, "Qwen2 and Qwen2.5", ("qwen2",), 151_936),
    KnownDraft("Qwen/Qwen3-0.6B", 596e6, "Qwen3", ("qwen3", "qwen3_moe", "qwen3_next"), 151_936),
    KnownDraft("Qwen/Qwen3.5-0.8B", 752e6, "Qwen3.5", ("qwen3_5", "qwen3_5_moe"), 248_320),
    KnownDraft("google/gemma-3-1b-it", 1.0e9, "Gemma 3", ("gemma3",), 262_144),
    KnownDraft("google/gemma-3-270m-it", 268e6, "Gemma 3", ("gemma3",), 262_144),
    KnownDraft("google/gemma-4-E2B-it", 2.28e9, "Gemma 4", ("gemma4", "gemma4_unified"), 262_144),
    KnownDraft("ibm-granite/granite-3.1-1b-a400m-instruct", 429e6, "Granite 3", ("granite", "granitemoe"), 49_155),
    KnownDraft(
        "mistralai/Ministral-3-3B-Instruct-2512-BF16",
        3.43e9,
        "Mistral",
        ("mistral", "ministral3", "llama"),  # GGUF stores Mistral as Llama
        131_072,
    ),
)


class NoKnownDraftError(Exception):
    """No entry of KNOWN_DRAFTS applies. The message is a sentence that gives the reason."""


def find_known_draft(target: Checkpoint) -> KnownDraft:
    """Return the entry for `target`, judging by its config. Raise NoKnownDraftError if there is none."""
    unknown_family_error = NoKnownDraftError("No draft model is known for the target's family.")
    try:
        model_config = read_model_config(target, "cpu")
    except ModelError as error:  # an architecture that only another backend runs
        raise unknown_family_error from error
    drafts = [draft for draft in KNOWN_DRAFTS if _matches_family(draft, target, model_config)]
    if not drafts:
        raise unknown_family_error
    parameter_count = count_active_parameters(model_config)
    for draft in drafts:
        if parameter_count >= MIN_SIZE_RATIO * draft.parameter_count:
            return draft
    raise NoKnownDraftError(
        f"The target has {format_parameter_count(parameter_count)} active parameters, which is less than "
        f"{MIN_SIZE_RATIO} times those of {drafts[-1].name}."
    )


def count_active_parameters(model_config: ModelConfig) -> int:
    """Return the number of weights that one token is multiplied by, which excludes tables and unselected experts."""
    sources = iterate_streamed_sources(model_config)
    parameter_count = sum(source.linear.weight_count for source in sources if isinstance(source, MatrixSource))
    for layer in model_config.layers:
        if moe := layer.moe:
            expert_size = (
                moe.experts.gate_up_proj.weight_count + moe.experts.down_proj.weight_count
            ) // moe.expert_count
            parameter_count -= (moe.expert_count - moe.experts_per_token) * expert_size
    return parameter_count


def _matches_family(draft: KnownDraft, target: Checkpoint, model_config: ModelConfig) -> bool:
    model_type = find_model_type(get_text_config(target.config)) or find_model_type(target.config)
    return (
        str(model_type).removesuffix("_text") in draft.model_types
        and abs(model_config.vocab_size - draft.vocab_size) <= VOCAB_SIZE_TOLERANCE
        and model_config.hidden_size <= draft.max_hidden_size
        and draft.name_part in (target.hub_id or target.path.name).lower()
    )
