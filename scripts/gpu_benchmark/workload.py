"""The shapes of the two models, and the sizes of the requests."""

import random
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class ModelShape:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int

    @property
    def kv_size(self) -> int:
        return self.hidden_size // self.num_attention_heads * self.num_key_value_heads


@dataclass(frozen=True)
class Workload:
    target: ModelShape
    draft: ModelShape
    prompt_count: int  # of the single client
    num_prompt_tokens: int
    num_output_tokens: int
    client_count: int
    num_short_tokens: int  # in the prompts of concurrent clients, and in the outputs that are only compared
    num_prefill_tokens: int
    repeat_count: int

    def create_prompts(self, count: int, length: int) -> list[list[int]]:
        return [random.Random(seed).choices(range(self.target.vocab_size), k=length) for seed in range(count)]


FULL_WORKLOAD = Workload(
    target=ModelShape(128_256, 4096, 14_336, 32, 32, 8),  # Llama 3.1 8B
    draft=ModelShape(128_256, 2048, 8192, 16, 32, 8),  # Llama 3.2 1B
    prompt_count=6,
    num_prompt_tokens=256,
    num_output_tokens=256,
    client_count=32,
    num_short_tokens=32,
    num_prefill_tokens=2048,
    repeat_count=15,
)
TINY_WORKLOAD = Workload(
    target=ModelShape(256, 64, 128, 1, 2, 1),
    draft=ModelShape(256, 64, 64, 1, 2, 1),
    prompt_count=1,
    num_prompt_tokens=8,
    num_output_tokens=6,
    client_count=2,
    num_short_tokens=6,
    num_prefill_tokens=40,
    repeat_count=1,
)


@dataclass(frozen=True)
class Benchmark:
    """The input of every stage."""

    workload: Workload
    pair_directory: Path
    acceptance_rate: float
    settings: dict[str, Any]  # of the daemon
    measurement_names: frozenset[str]  # those that the selected rows need
    pytest_arguments: list[str]


@dataclass(frozen=True)
class Measurement:
    name: str
    value: float
    details: str
