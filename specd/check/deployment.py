"""Checks a deployment through its client: plain decoding against a reference, and speculative against plain."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property
from typing import Any, cast

from specd.backends.registry import AUTO, BACKENDS
from specd.check.comparison import ComparisonSection, CompletionComparison, Tolerance, compare_generated
from specd.check.golden import TOP_LOGPROB_COUNT, GoldenFile, RecordedCompletion
from specd.check.local_model import LocalModel
from specd.check.prompts import CheckPrompt
from specd.client.blocking import Client
from specd.config.settings import NO_DRAFT


class DeploymentCheck:
    def __init__(self, client: Client, tolerance: float | None) -> None:
        self._client = client
        status = client.status()
        self.settings = status["settings"]
        self.has_experts: bool = status["weights"]["has_experts"]
        weight_format = self.settings["weights"]
        # Whether the cpu backend multiplies a quantized checkpoint's blocks as they are stored, by 8-bit activations.
        keeps_blocks = self.settings["backend"] == "cpu" and weight_format != "bf16"
        self.has_stored_blocks = keeps_blocks and bool(status["weights"].get("checkpoint_quantization"))
        self._tolerance = Tolerance.create_for_model(
            weight_format, self.has_experts, tolerance, self.settings["kv_cache_dtype"], self.has_stored_blocks
        )
        self._plain_completions: dict[tuple[tuple[int, ...], int], RecordedCompletion] = {}  # by prompt and length
        self.has_accepted_draft_tokens = False

    @cached_property
    def local_model(self) -> LocalModel:
        """The target's checkpoint. It is opened on first use, as a check against a golden file may not need it."""
        return LocalModel(self.settings)

    @property
    def has_draft(self) -> bool:
        return bool(self.settings["draft"] != NO_DRAFT)

    @property
    def has_low_precision_weights(self) -> bool:
        """Whether the cpu backend quantized the weights so coarsely that their error could hide a fault."""
        return self.settings["backend"] == "cpu" and self.settings["weights"] in ("int8", "int4")

    @property
    def is_quantized(self) -> bool:
        """Whether the cpu backend quantizes the weights or the KV cache. No other backend's loss can be measured."""
        has_int12_weights = self.settings["weights"] == "int12"
        return self.has_low_precision_weights or has_int12_weights or self.settings["kv_cache_dtype"] != AUTO

    def describe_formats(self) -> str:
        """Return a phrase such as "int4 weights". A golden file's origin ends with it, which GoldenFile parses."""
        dtype = self.settings["kv_cache_dtype"]
        kv_cache = "" if dtype == AUTO else f"an {dtype} KV cache, "
        return f"{kv_cache}{self.settings['weights']} weights"

    def record_completions(self, prompts: Sequence[CheckPrompt], max_tokens: int) -> GoldenFile:
        """Return the deployment's own completions, from plain decoding."""
        completions = []
        for prompt in prompts:
            completion = self._generate_completion(prompt.label, prompt.token_ids, max_tokens, speculation=False)
            self._plain_completions[tuple(prompt.token_ids), len(completion.token_ids)] = completion
            completions.append(completion)
        origin = f"specd's {self.settings['backend']} backend, with {self.describe_formats()}"
        return GoldenFile(self.settings["target"], origin, completions)

    def compare_decoding(self, golden: GoldenFile, is_reference: bool) -> Iterator[ComparisonSection]:
        """Yield each comparison when it is complete. `is_reference` is false for a result of `record_completions`."""
        if is_reference:
            comparisons = [
                compare_generated(expected, self._generate_plain, self._tolerance) for expected in golden.completions
            ]
            yield ComparisonSection(f"Plain decoding against {golden.origin}", comparisons)
        if not self.has_draft:
            return

        if is_reference and self.settings["greedy_only"]:  # only the reference has log-probabilities to show a near-tie
            comparisons = self._compare_speculative(golden.completions, self._tolerance)
            yield ComparisonSection(f"Speculative decoding against {golden.origin}", comparisons)
            return

        plain_completions = [
            replace(self._generate_plain(expected.prompt_token_ids, len(expected.token_ids)), label=expected.label)
            for expected in golden.completions
        ]
        title = "Speculative decoding against plain"
        tolerance = self._tolerance
        if BACKENDS[self.settings["backend"]].is_batch_invariant:
            title += ", which must be exact"
            tolerance = Tolerance(0.0)
        yield ComparisonSection(title, self._compare_speculative(plain_completions, tolerance))

    def _compare_speculative(
        self, expected_completions: Sequence[RecordedCompletion], tolerance: Tolerance
    ) -> list[CompletionComparison]:
        """Run the requests concurrently, so that the check covers batching."""

        def compare_completion(expected: RecordedCompletion) -> CompletionComparison:
            return compare_generated(expected, self._generate_speculative, tolerance)

        with ThreadPoolExecutor(self.settings["max_sequences"]) as executor:
            return list(executor.map(compare_completion, expected_completions))

    def _generate_plain(self, prompt_token_ids: list[int], token_count: int) -> RecordedCompletion:
        key = tuple(prompt_token_ids), token_count
        if key not in self._plain_completions:
            self._plain_completions[key] = self._generate_completion(
                "", prompt_token_ids, token_count, speculation=False, ignore_eos=True
            )
        return self._plain_completions[key]

    def _generate_speculative(self, prompt_token_ids: list[int], token_count: int) -> RecordedCompletion:
        return self._generate_completion("", prompt_token_ids, token_count, ignore_eos=True)

    def _generate_completion(
        self, label: str, prompt_token_ids: list[int], max_tokens: int, **request_settings: Any
    ) -> RecordedCompletion:
        logprob_count = None if self.settings["greedy_only"] else TOP_LOGPROB_COUNT
        result = self._client.generate(
            prompt_token_ids, max_tokens=max_tokens, logprobs=logprob_count, **request_settings
        )
        if result.stats.accepted:
            self.has_accepted_draft_tokens = True
        logprobs = [{top.token_id: cast(float, top.logprob) for top in token.top} for token in result.logprobs or ()]
        return RecordedCompletion(label, prompt_token_ids, result.token_ids, logprobs or None)
