"""A benchmark target for any server with OpenAI-compatible chat completions."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from http.client import HTTPException
from typing import Any
from urllib.error import HTTPError
from urllib.request import Request, urlopen

from specd.bench.prompts import BenchmarkPrompt
from specd.bench.runner import TimedRequest
from specd.errors import ConnectError, ProtocolError, SettingError
from specd.utils.formatting import get_first_line

API_KEY_VARIABLE = "SPECD_AGAINST_KEY"
TIMEOUT_SECONDS = 600
INVALID_BODY_STATUSES = (400, 422)
MULTI_TOKEN_CHUNK_RATIO = 1.2  # with more tokens for each chunk, the server is taken to send several in one


class OpenAITarget:
    def __init__(self, url: str, model: str | None, request_fields: Mapping[str, Any]) -> None:
        """Send `request_fields` with every request. Without `model`, use the first that the server lists."""
        if not url.startswith(("http://", "https://")):
            raise SettingError(f"--against is {url!r}, but must start with http:// or https://.")
        self._base_url = url.rstrip("/").removesuffix("/chat/completions").removesuffix("/v1") + "/v1"
        self._request_fields = request_fields
        self.model = model or self._fetch_first_model()
        self.accepts_cache_salt: bool | None = None  # known after the first request

    def generate(self, prompt: BenchmarkPrompt, cache_salt: str, max_tokens: int) -> TimedRequest:
        """Send `cache_salt`, which is vLLM's extension, unless the server rejected the first request with it."""
        if self.accepts_cache_salt is not False:
            try:
                request = self._stream_output(prompt, max_tokens, cache_salt=cache_salt)
            except ConnectError as error:
                is_rejection = isinstance(error.__cause__, HTTPError) and error.__cause__.code in INVALID_BODY_STATUSES
                if self.accepts_cache_salt or not is_rejection:
                    raise
                self.accepts_cache_salt = False
            else:
                self.accepts_cache_salt = True
                return request
        return self._stream_output(prompt, max_tokens)

    def prefill(self, prompt: BenchmarkPrompt, cache_salt: str) -> TimedRequest:
        return self.generate(prompt, cache_salt, max_tokens=1)

    def _stream_output(self, prompt: BenchmarkPrompt, max_tokens: int, **extra_fields: str) -> TimedRequest:
        body = {
            "model": self.model,
            "messages": prompt.messages,
            "max_tokens": max_tokens,
            **self._request_fields,
            **extra_fields,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        request = TimedRequest()
        chunk_lengths = []  # in characters
        with self._send_request("chat/completions", body) as response:
            for event in self._read_events(response):
                for choice in event.get("choices") or ():
                    delta = choice.get("delta") or {}
                    generated_text = delta.get("content") or delta.get("reasoning_content") or ""
                    if generated_text or choice.get("finish_reason"):
                        request.record_chunk(delta.get("content") or "")
                        chunk_lengths.append(len(generated_text))
                usage = event.get("usage") or {}
                request.num_output_tokens = int(usage.get("completion_tokens") or request.num_output_tokens)
        if not (request.num_output_tokens and request.first_token_time):  # counting chunks would undercount tokens
            raise ProtocolError(
                f"{self._base_url} did not stream a completion with usage, so its tokens cannot be counted."
            )
        if request.num_output_tokens > MULTI_TOKEN_CHUNK_RATIO * len(chunk_lengths):
            estimate = request.num_output_tokens * chunk_lengths[0] / max(1, sum(chunk_lengths))
            request.num_first_chunk_tokens = max(1, round(estimate))
        return request

    def _read_events(self, response: Any) -> Iterator[Any]:
        """Yield the JSON of each server-sent event. Raise ProtocolError for an error event."""
        for line in response:
            if not line.startswith(b"data:"):
                continue
            data = line.removeprefix(b"data:").strip()
            if data == b"[DONE]":
                continue
            event = json.loads(data)
            if error := event.get("error"):
                raise ProtocolError(f"{self._base_url} failed during the stream: {get_first_line(error)}.")
            yield event

    def _fetch_first_model(self) -> str:
        with self._send_request("models") as response:
            return str(json.load(response)["data"][0]["id"])

    @contextmanager
    def _send_request(self, path: str, body: object = None) -> Iterator[Any]:
        """Yield the response to a POST of `body`, or to a GET. Errors in the block become specd errors too."""
        url = f"{self._base_url}/{path}"
        try:
            request = Request(url, json.dumps(body).encode() if body else None, {"Content-Type": "application/json"})
            if api_key := os.environ.get(API_KEY_VARIABLE):
                request.add_unredirected_header("Authorization", f"Bearer {api_key.strip()}")
            with urlopen(request, timeout=TIMEOUT_SECONDS) as response:
                yield response
        except HTTPError as error:
            excerpt = error.read(300).decode(errors="replace")
            hint = f" Set {API_KEY_VARIABLE} to its API key." if error.code in (401, 403) else ""
            raise ConnectError(f"{url} returned HTTP {error.code}: {excerpt}.{hint}") from error
        except (OSError, HTTPException) as error:
            cause = getattr(error, "reason", None) or get_first_line(error)
            raise ConnectError(f"Cannot reach {url}: {cause}.") from error
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise ProtocolError(f"The response of {url} is not OpenAI-compatible ({type(error).__name__}).") from error
