"""Times the benchmark targets on the same prompts. They are interleaved, so that machine noise affects them equally."""

import json
import secrets
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from typing import Protocol

from specd.api.results import Stats
from specd.bench.prompts import SHORT_PROMPT, BenchmarkPrompt

# The names of the benchmark targets, which are keys of the JSON report.
SPECULATIVE = "speculative"
PLAIN = "plain"
EXTERNAL = "against"

_WARM_UP_TOKENS = 8


@dataclass(slots=True)
class TimedRequest:
    """One request and its response, timed by the client's clock."""

    send_time: float = field(default_factory=time.monotonic)
    first_token_time: float = 0.0
    last_token_time: float = 0.0
    text: str = ""
    num_output_tokens: int = 0
    num_first_chunk_tokens: int = 1
    # Only specd reports the following. The last two have an entry for each step after the first.
    stats: Stats = field(default_factory=Stats)
    token_ids: list[int] = field(default_factory=list)
    accepted_counts: list[int] = field(default_factory=list)
    pass_seconds: list[float] = field(default_factory=list)

    @property
    def num_decode_tokens(self) -> int:
        """The number of output tokens after the first chunk."""
        return self.num_output_tokens - self.num_first_chunk_tokens

    @property
    def decode_seconds(self) -> float:
        return self.last_token_time - self.first_token_time

    def record_chunk(self, text: str) -> None:
        self.last_token_time = time.monotonic()
        self.first_token_time = self.first_token_time or self.last_token_time
        self.text += text


@dataclass(frozen=True, slots=True)
class BenchmarkTrial:
    """The result of one benchmark target on one prompt."""

    prompt: BenchmarkPrompt
    group_index: int  # the trials of one group ran concurrently
    first_token_seconds: float  # when the prompt was not cached
    request: TimedRequest


class BenchmarkTarget(Protocol):
    """A server, with the settings of its requests."""

    def generate(self, prompt: BenchmarkPrompt, cache_salt: str, max_tokens: int) -> TimedRequest:
        """Stream the output for `prompt`."""

    def prefill(self, prompt: BenchmarkPrompt, cache_salt: str) -> TimedRequest:
        """Put `prompt` into the prefix cache, without leaving anything from which its output could be drafted."""


def create_cache_salt() -> str:
    """Return a salt under which no server has cached a prefix or an output."""
    return secrets.token_hex(16)


def run_trials(
    prompts: Sequence[BenchmarkPrompt], targets: Mapping[str, BenchmarkTarget], max_tokens: int, concurrency: int
) -> Iterator[dict[str, list[BenchmarkTrial]]]:
    """Yield the trials of each group of `concurrency` prompts, by target name. The order of the targets rotates.

    No target generates the output for a prompt twice under one cache salt, and no two targets share a salt. Concurrent
    prompts are prefilled first, since the prefill of one would otherwise count as decode time of the others.
    """
    for target in targets.values():
        target.generate(SHORT_PROMPT, create_cache_salt(), _WARM_UP_TOKENS)
    names = list(targets)
    salted_prompts = {name: _assign_cache_salts(prompts) for name in names}
    for group_index, start in enumerate(range(0, len(prompts), concurrency)):
        rotation = group_index % len(names)
        trials = {}
        for name in names[rotation:] + names[:rotation]:
            group = salted_prompts[name][start : start + concurrency]
            prefills = _run_concurrently(targets[name].prefill, group) if concurrency > 1 else None
            requests = _run_concurrently(partial(targets[name].generate, max_tokens=max_tokens), group)
            trials[name] = [
                BenchmarkTrial(prompt, group_index, uncached.first_token_time - uncached.send_time, request)
                for (prompt, _), uncached, request in zip(group, prefills or requests, requests, strict=True)
            ]
        yield trials


def _assign_cache_salts(prompts: Sequence[BenchmarkPrompt]) -> list[tuple[BenchmarkPrompt, str]]:
    """Pair each of `prompts` with a new salt. Distinct prompts share one, and so do their n-th repetitions."""
    base_salt = create_cache_salt()
    occurrence_counts = Counter[str]()
    salted_prompts = []
    for prompt in prompts:
        key = json.dumps(prompt.messages, sort_keys=True)
        occurrence_counts[key] += 1
        salted_prompts.append((prompt, f"{base_salt}-{occurrence_counts[key]}"))
    return salted_prompts


def _run_concurrently(
    send_request: Callable[[BenchmarkPrompt, str], TimedRequest], salted_prompts: Sequence[tuple[BenchmarkPrompt, str]]
) -> list[TimedRequest]:
    """Run each of `salted_prompts` on its own daemon thread. Ctrl-C would wait for the threads of a pool."""

    def run_request(future: Future[TimedRequest], prompt: BenchmarkPrompt, cache_salt: str) -> None:
        try:
            with prompt.identify_in_errors():
                future.set_result(send_request(prompt, cache_salt))
        except Exception as error:
            future.set_exception(error)

    futures = [Future[TimedRequest]() for _ in salted_prompts]
    for future, salted_prompt in zip(futures, salted_prompts, strict=True):
        threading.Thread(target=run_request, args=(future, *salted_prompt), daemon=True).start()
    return [future.result() for future in futures]
