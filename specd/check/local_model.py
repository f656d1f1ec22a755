"""Runs a deployment's checkpoint outside its daemon, in subprocesses, so that the command loads no model library."""

import json
import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

import msgspec

from specd.backends.protocol import ModelSpec
from specd.check.golden import GoldenFile, parse_logprobs
from specd.check.prompts import CheckPrompt, encode_prompts
from specd.check.results import MatrixResult, QuantizationLoss, QuantizationResult
from specd.checkpoint.integrity import verify_download
from specd.checkpoint.quantized.config import get_quantization_method
from specd.config.template_file import read_template_file
from specd.daemon.planning.model_resolution import resolve_model
from specd.daemon.planning.selected_model import estimate_model_memory
from specd.daemon.text.tokenizer import Tokenizer
from specd.errors import ModelError, SettingError
from specd.models.memory_estimate import estimate_generic_memory
from specd.utils.formatting import format_bytes, get_first_line
from specd.utils.system import get_available_memory

MAX_PASSAGE_TOKENS = 512
MIN_PASSAGE_TOKENS = 4
REFERENCE_HINT = "Use --golden with a file saved on another machine, or --no-reference."
SUBPROCESS_VARIABLES = {
    "CUDA_VISIBLE_DEVICES": "",
    "OPENBLAS_NUM_THREADS": "1",
    "USE_HUB_KERNELS": "0",  # or transformers could replace the reference's layers with kernels from the Hub
}

Passage = tuple[list[int], int]  # token ids, and the index of the first one that is scored


class LocalModel:
    """The target checkpoint and tokenizer of the deployment whose status reports `settings`."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self._settings = settings
        self._source = resolve_model(settings["target"]).source
        self._checkpoint = self._source.checkpoint
        vocab_size = estimate_generic_memory(self._checkpoint.config, "original", 0).vocab_size
        self._tokenizer = Tokenizer(self._checkpoint, vocab_size, _read_template_source(settings))

    def create_prompts(self, texts: Sequence[str], max_tokens: int) -> list[CheckPrompt]:
        """Return prompts for `texts`, or the default ones, that leave `max_tokens` of the context for the output."""
        max_context = self._settings["max_context"]
        if max_tokens >= max_context:
            raise SettingError(
                f"--max-tokens is {max_tokens:,}, but must be less than max_context, which is {max_context:,}."
            )
        template_variables = self._settings["template_variables"] or {}
        return encode_prompts(self._tokenizer, texts, template_variables, max_context - max_tokens)

    def run_reference(self, prompts: Sequence[CheckPrompt], max_tokens: int) -> GoldenFile:
        """Return the greedy completions of transformers."""
        required_bytes = self._estimate_float32_bytes()
        available_bytes = get_available_memory()
        if required_bytes > available_bytes:
            raise ModelError(
                f"transformers needs {format_bytes(required_bytes)} of memory for the reference, and "
                f"{format_bytes(available_bytes)} is available. {REFERENCE_HINT}"
            )
        self._download_missing_files()
        verify_download(self._checkpoint)
        request = {
            "model": self._settings["target"],
            "path": str(self._checkpoint.path),
            "prompts": list(map(asdict, prompts)),
            "max_tokens": max_tokens,
            "max_context": self._settings["max_context"],
            "eos_token_ids": self._tokenizer.eos_ids,
        }
        output = _run_subprocess("reference", request, "transformers could not run the reference", REFERENCE_HINT)
        return GoldenFile.from_json(output)

    def verify_quantization(self, golden: GoldenFile | None) -> QuantizationResult:
        """Test each quantized matrix, and run the original weights over the completions of `golden`, if given."""
        request = self._create_scoring_request(_list_passages(golden) if golden else [])
        hint = "The check of quantized weights is incomplete without them."
        result = json.loads(_run_subprocess("quantization", request, "The original weights could not be run", hint))
        original_completions = []
        for completion, rows in zip(golden.completions if golden else [], result["logprobs"], strict=True):
            logprobs = parse_logprobs(rows)
            token_ids = [max(row, key=row.__getitem__) for row in logprobs]
            original_completions.append(replace(completion, token_ids=token_ids, logprobs=logprobs))
        return QuantizationResult([MatrixResult(**fields) for fields in result["matrices"]], original_completions)

    def measure_loss(self, golden: GoldenFile, text: str | None) -> QuantizationLoss:
        """Measure the quantization loss on `text`, or on the completions of `golden` if that is None."""
        request = self._create_scoring_request(_list_passages(golden) if text is None else self._split_text(text))
        output = _run_subprocess("loss", request, "The loss could not be measured", "The check itself is complete.")
        return QuantizationLoss(**json.loads(output))

    def _estimate_float32_bytes(self) -> int:
        if get_quantization_method(self._checkpoint.config):  # the generic estimate cannot count its weights
            return 2 * estimate_model_memory(self._source, "cpu", "bf16").disk_bytes
        return 2 * estimate_generic_memory(self._checkpoint.config, "bf16", self._source.weight_bytes).weight_bytes

    def _split_text(self, text: str) -> list[Passage]:
        """Return the complete passages of `text`. As in llama-perplexity, the second half of each is scored."""
        token_ids = self._tokenizer.encode_reference(text)
        size = min(MAX_PASSAGE_TOKENS, self._settings["max_context"], len(token_ids))
        if size < MIN_PASSAGE_TOKENS:
            raise SettingError(f"--text has {len(token_ids)} tokens, which is too few to measure the loss.")
        return [(token_ids[end - size : end], size // 2 + 1) for end in range(size, len(token_ids) + 1, size)]

    def _create_scoring_request(self, passages: Sequence[Passage]) -> dict[str, Any]:
        self._download_missing_files()
        spec = ModelSpec(
            backend="cpu",
            name=self._checkpoint.name,
            path=str(self._checkpoint.path.absolute()),
            weights=self._settings["weights"],
            vocabulary=self._tokenizer.vocabulary,
            max_context=self._settings["max_context"],  # it selects LongRoPE's factors
            slot_count=1,
            kv_cache_tokens=max((len(token_ids) for token_ids, _ in passages), default=1),
            thread_count=self._settings["threads"],
            kv_cache_dtype=self._settings["kv_cache_dtype"],
        )
        return {"spec": msgspec.to_builtins(spec), "passages": passages}

    def _download_missing_files(self) -> None:
        if self._source.list_absent_files():
            self._source.download()


def _read_template_source(settings: Mapping[str, Any]) -> str | None:
    """Return the source of the deployment's --chat-template, if it has one."""
    if not settings.get("chat_template"):
        return None
    template_file = read_template_file(settings["chat_template"])
    if template_file.digest != settings["chat_template_digest"]:
        raise SettingError(f"{template_file.describe()} has changed since the daemon read it. Reload the daemon.")
    return template_file.source


def _list_passages(golden: GoldenFile) -> list[Passage]:
    return [
        (completion.prompt_token_ids + completion.token_ids, len(completion.prompt_token_ids))
        for completion in golden.completions
    ]


def _run_subprocess(module_name: str, request: object, failure_message: str, hint: str) -> str:
    """Run `specd.check.{module_name}` with `request` as JSON on its stdin, and return its stdout."""
    completed = subprocess.run(
        [sys.executable, "-m", f"specd.check.{module_name}"],
        input=json.dumps(request),
        capture_output=True,
        errors="replace",
        env=os.environ | SUBPROCESS_VARIABLES,
        cwd="/",  # keeps the modules of the user's working directory off sys.path
    )
    if completed.returncode:
        stderr_lines = completed.stderr.strip().splitlines()
        cause = get_first_line(stderr_lines[-1]) if stderr_lines else f"exit status {completed.returncode}"
        raise ModelError(f"{failure_message}: {cause}. {hint}")
    return completed.stdout
