"""Benchmark targets for a specd daemon's socket."""

from collections.abc import Mapping
from typing import Any

from specd.bench.prompts import SHORT_PROMPT, BenchmarkPrompt
from specd.bench.runner import TimedRequest
from specd.client.blocking import Client
from specd.config.settings import LOOKUP, NO_DRAFT

# The target sends a sequence to the draft process only if max_tokens is at least 3. At this temperature those tokens
# are random, so lookup's history learns nothing about the real output.
DRAFT_PREFILL_SETTINGS = {"max_tokens": 3, "temperature": 100, "top_k": 0, "top_p": 1, "min_p": 0, "seed": None}
MAX_PROBE_TOKENS = 24


class SpecdTarget:
    def __init__(self, client: Client, request_settings: Mapping[str, Any]) -> None:
        """Send `request_settings` with every request."""
        self._client = client
        self._request_settings = dict(request_settings)
        daemon_settings = client.status()["settings"]
        uses_model = request_settings.get("speculation", True) and daemon_settings["draft"] not in (LOOKUP, NO_DRAFT)
        prefills_draft = uses_model and not daemon_settings["greedy_only"]
        self._prefill_settings = DRAFT_PREFILL_SETTINGS if prefills_draft else {"max_tokens": 1}

    def generate(self, prompt: BenchmarkPrompt, cache_salt: str, max_tokens: int) -> TimedRequest:
        return self._stream_output(prompt, cache_salt, {"max_tokens": max_tokens})

    def prefill(self, prompt: BenchmarkPrompt, cache_salt: str) -> TimedRequest:
        return self._stream_output(prompt, cache_salt, self._prefill_settings)

    def _stream_output(self, prompt: BenchmarkPrompt, cache_salt: str, overrides: Mapping[str, Any]) -> TimedRequest:
        settings = {**self._request_settings, **overrides, "reference": prompt.reference, "cache_salt": cache_salt}
        request = TimedRequest()
        stream = self._client.stream(messages=prompt.messages, **settings)
        for chunk in stream:
            if request.token_ids:
                request.accepted_counts.append(len(chunk.token_ids) - 1)
                request.pass_seconds.append(chunk.pass_seconds)
            request.record_chunk(chunk.text)
            request.token_ids += chunk.token_ids
        assert stream.result
        request.stats = stream.result.stats
        request.num_output_tokens = len(request.token_ids)
        return request


class DriftProbe(SpecdTarget):
    """Runs the same short plain decoding whatever the prompt, so that its throughput follows the machine's speed."""

    def __init__(self, client: Client) -> None:
        super().__init__(client, {"speculation": False, "temperature": 0, "ignore_eos": True})

    def generate(self, prompt: BenchmarkPrompt, cache_salt: str, max_tokens: int) -> TimedRequest:
        return super().generate(SHORT_PROMPT, cache_salt, min(max_tokens, MAX_PROBE_TOKENS))

    def prefill(self, prompt: BenchmarkPrompt, cache_salt: str) -> TimedRequest:
        return super().prefill(SHORT_PROMPT, cache_salt)
