"""The daemon's settings. Their flags, environment variables, config keys and keyword arguments derive from these."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from specd.backends.registry import AUTO, BACKENDS
from specd.checkpoint.files import resolve_model_path
from specd.config.fields import LabelFunction, Settings, declare_setting, format_flag, validate_known_names
from specd.config.request_settings import NEUTRAL_SAMPLING, RequestSettings
from specd.config.template_file import validate_template_path
from specd.config.validators import (
    MAX_INT32,
    validate_address,
    validate_buckets,
    validate_json_value,
    validate_model_name,
    validate_origins,
)
from specd.errors import SettingError
from specd.utils.files import expand_user

DEFAULT_TARGET = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
# The values of `draft` that are not a model.
MTP = "mtp"
LOOKUP = "lookup"
NO_DRAFT = "none"
DRAFT_KEYWORDS = (AUTO, MTP, LOOKUP, NO_DRAFT)
WEIGHT_FORMATS = (AUTO, "original", "bf16", "int12", "int8", "int4")
ENDPOINT_SETTINGS = ("socket", "socket_group", "http", "metrics")
DRAFT_MODEL_SETTINGS = ("draft_backend", "draft_weights", "draft_ahead")
DRAFT_PROCESS_SETTINGS = ("draft_cores", "max_draft_tokens", "lookup_match", "lookup_tokens")
HTTP_SETTINGS = ("api_key_file", "allow_origin", "served_model_name")


def get_canonical_model_name(model: str) -> str:
    """Return a name for `model` that is independent of the working directory: its real path, if it is a local one."""
    path = expand_user(model)
    if model not in ("", *DRAFT_KEYWORDS) and os.access(path, os.F_OK):
        return str(resolve_model_path(path))
    return model


def _validate_sampling_defaults(label: str, values: Mapping[str, Any]) -> dict[str, Any]:
    validate_known_names(values, NEUTRAL_SAMPLING, f"key of {label}")
    return RequestSettings.parse(values, lambda name: f"{name} of {label}").get_overrides()


@dataclass(frozen=True)
class ModelSettings(Settings):
    """The models to load, the devices that they run on, and the limits of speculative decoding."""

    target: str | None = declare_setting(
        str,
        None,
        "MODEL",
        "The target model, which determines the output: a directory, a GGUF file, or a Hugging Face id with an "
        f"optional quantization, as in ORG/REPO:Q4_K_M. Default: {DEFAULT_TARGET}.",
    )
    draft: str = declare_setting(
        str,
        AUTO,
        "MODEL|auto|mtp|lookup|none",
        "What proposes draft tokens for speculative decoding: a draft model, a draft head, the target's own MTP "
        "layers, n-gram lookup, or nothing; auto takes MTP layers, else a known small model, else lookup.",
    )
    chat_template: str | None = declare_setting(
        str,
        None,
        "FILE",
        "A Jinja file, or a tokenizer_config.json, whose chat template replaces those of the target model.",
        validator=validate_template_path,
    )
    backend: str = declare_setting(
        str, AUTO, "NAME", "The backend that runs the target model.", choices=(AUTO, *BACKENDS)
    )
    draft_backend: str | None = declare_setting(
        str, None, "NAME", "The backend that runs the draft model. Default: as --backend.", choices=(AUTO, *BACKENDS)
    )
    target_cores: str | None = declare_setting(
        str, None, "RANGES", "The CPUs, NeuronCores or GPU of the target process, such as 0-7."
    )
    draft_cores: str | None = declare_setting(
        str, None, "RANGES", "The CPUs, NeuronCores or GPU of the draft process. specd prints the defaults."
    )
    threads: int | None = declare_setting(
        int, None, "N", "Threads in each worker process. Default: one for each of its physical cores.", limits=(1, 1024)
    )
    weights: str = declare_setting(
        str,
        AUTO,
        "FORMAT",
        "The precision or quantization of the target model's weights; auto is int12 for a 16-bit checkpoint on a CPU "
        "where that is faster, otherwise original.",
        choices=WEIGHT_FORMATS,
    )
    draft_weights: str = declare_setting(
        str,
        AUTO,
        "FORMAT",
        "The precision or quantization of the draft model's weights; auto is int8 for an unquantized checkpoint on "
        "cpu or cuda, otherwise original.",
        choices=WEIGHT_FORMATS,
    )
    max_context: int | None = declare_setting(
        int,
        None,
        "N",
        "The context length, in prompt and output tokens. Default: the model's limit, if memory allows.",
        limits=(2, MAX_INT32),
    )
    max_sequences: int | None = declare_setting(
        int,
        None,
        "N",
        "The maximum number of requests in a batch (continuous batching). Default: 16 (cuda: 64, Neuron: 4), if "
        "memory allows.",
        limits=(1, 128),
    )
    kv_cache_tokens: int | None = declare_setting(
        int,
        None,
        "N",
        "The capacity of the KV cache, in tokens, for all requests together. Default: from the available memory.",
        limits=(64, MAX_INT32),
    )
    kv_cache_dtype: str = declare_setting(
        str,
        AUTO,
        "TYPE",
        "The data type of the target model's KV cache. int8 (cpu backend) takes about half the memory.",
        choices=(AUTO, "int8"),
    )
    max_draft_tokens: int | None = declare_setting(
        int,
        None,
        "N",
        "The maximum number of draft tokens for a request in one step. Default: chosen by the cost model.",
        limits=(1, 128),
    )
    lookup_match: int = declare_setting(int, 1, "N", "The minimum match length for n-gram lookup.", limits=(1, 16))
    lookup_tokens: int | None = declare_setting(
        int,
        None,
        "N",
        "The maximum number of consecutive draft tokens from n-gram lookup. Default: chosen by the cost model.",
        limits=(1, 128),
    )
    draft_ahead: str = declare_setting(
        str,
        AUTO,
        "WHEN",
        "Run the draft model while the target verifies; auto does so if the two share no core.",
        choices=(AUTO, "on", "off"),
    )
    greedy_only: bool = declare_setting(
        bool, False, "", "Reject sampling, penalties and logprobs. On Neuron, logits then stay on the device."
    )
    context_buckets: list[int] | None = declare_setting(
        list, None, "N,N", "On Neuron, the lengths that prompts are padded to for prefill.", validator=validate_buckets
    )
    token_buckets: list[int] | None = declare_setting(
        list, None, "N,N", "On Neuron, the KV cache lengths that decoding is compiled for.", validator=validate_buckets
    )

    @property
    def target_model(self) -> str:
        return DEFAULT_TARGET if self.target is None else self.target

    @property
    def has_draft_model(self) -> bool:
        """Whether `draft` is a model or a head. Planning replaces AUTO, which may become one."""
        return self.draft not in (LOOKUP, NO_DRAFT)

    def validate_consistency(self, get_label: LabelFunction) -> None:
        if self.max_context and self.kv_cache_tokens and self.max_context > self.kv_cache_tokens:
            raise SettingError(
                f"{get_label('max_context')} is more than {get_label('kv_cache_tokens')}, but one sequence must fit in "
                "the KV cache."
            )

    def get_warnings(self) -> list[str]:
        """Return a warning for each setting that has no effect."""
        warnings = []
        for name in self.get_overrides():
            if name in DRAFT_MODEL_SETTINGS and not self.has_draft_model:
                warnings.append(f"{format_flag(name)} has no effect without a draft model.")
            if name in DRAFT_PROCESS_SETTINGS and self.draft == NO_DRAFT:
                warnings.append(f"{format_flag(name)} has no effect without drafting.")
        return warnings


@dataclass(frozen=True)
class SocketSettings(Settings):
    """The Unix socket, which both a daemon and its clients need."""

    socket: str | None = declare_setting(
        str, None, "PATH", "The daemon's Unix socket. Default: in the user's runtime directory."
    )


@dataclass(frozen=True)
class ServeSettings(SocketSettings):
    """The daemon's endpoints, access control, request queue and request defaults."""

    socket_group: str | None = declare_setting(
        str, None, "GROUP", "Let this group use the socket. Default: only its owner."
    )
    max_queue: int = declare_setting(
        int, 256, "N", "The maximum number of waiting requests; further ones get a busy error.", limits=(0, 10_000)
    )
    drain_seconds: float = declare_setting(
        float, 30.0, "S", "How long running requests may continue after SIGTERM.", limits=(0, 3600)
    )
    template_variables: dict[str, Any] | None = declare_setting(
        dict,
        None,
        "JSON",
        'Chat template variables for every request, such as {"enable_thinking": false}.',
        validator=validate_json_value,
    )
    sampling_defaults: dict[str, Any] | None = declare_setting(
        dict,
        None,
        "JSON",
        'Defaults for requests that sample, such as {"top_p": 0.9}. They override generation_config.json.',
        validator=_validate_sampling_defaults,
    )
    served_model_name: str | None = declare_setting(
        str, None, "NAME", "The model name in HTTP responses and metrics.", validator=validate_model_name
    )
    log_level: str = declare_setting(
        str, "info", "LEVEL", "The lowest level that is logged.", choices=("debug", "info", "warning", "error")
    )
    http: str | None = declare_setting(
        str,
        None,
        "HOST:PORT",
        "Serve the OpenAI-compatible API, /health and /metrics at this address. Default: off.",
        validator=validate_address,
    )
    metrics: str | None = declare_setting(
        str,
        None,
        "HOST:PORT",
        "Serve only /health and Prometheus /metrics at this address. Default: off.",
        validator=validate_address,
    )
    api_key_file: str | None = declare_setting(
        str, None, "FILE", "The API keys of HTTP clients, one on each line. SPECD_API_KEY can set one too."
    )
    allow_origin: list[str] | None = declare_setting(
        tuple, None, "ORIGIN", "Allow CORS requests from this origin. May be repeated.", validator=validate_origins
    )

    def get_warnings(self) -> list[str]:
        """Return a warning for each setting that has no effect."""
        if self.http or self.metrics:
            return []
        unused_names = [name for name in self.get_overrides() if name in HTTP_SETTINGS]
        return [f"{format_flag(name)} has no effect without --http." for name in unused_names]
