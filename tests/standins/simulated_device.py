"""A backend that computes no model: each pass returns at once, or after the latency of a simulated device.

It serves greedy requests. The logits after a token depend only on that token and its position, as `SimulatedModel`
describes. `SIMULATED_DEVICE_PATHS` on the PYTHONPATH of a daemon make its workers load it in place of the cpu backend.
"""

import json
import time
from bisect import bisect_right
from collections import deque
from dataclasses import asdict, dataclass
from functools import cache, cached_property
from itertools import accumulate
from pathlib import Path

from specd.backends.pipelining import MAX_PENDING_PASSES, decode_token_reference
from specd.backends.protocol import ROOT_INDEX, BackendLimits
from specd.worker.polling import has_spare_cores

SIMULATED_DEVICE_PATHS = (Path(__file__).with_name("simulated_device_site"), Path(__file__).parents[2])
MODEL_FILE = "simulated_model.json"
VOCAB_SIZE = 65_536
MAX_CONTEXT = 32_768
# The probabilities of a token's four successors in a branching text. The last one also gets the remainder.
SUCCESSOR_PROBS = [(0.96, 0.02, 0.01, 0.005), (0.8, 0.1, 0.05, 0.03), (0.55, 0.25, 0.1, 0.05), (0.35, 0.3, 0.2, 0.1)]
NEGLIGIBLE_PROB = 1e-5


@dataclass(frozen=True)
class SimulatedModel:
    """The text visits the first `token_count` token ids, which is a power of two.

    Without `is_branching`, they form one cycle, and a draft is right for a fraction `acceptance_rate` of them.
    With it, the target picks one of four successors, and a draft knows only their probabilities.
    """

    is_draft: bool = False
    token_count: int = VOCAB_SIZE
    is_branching: bool = False
    acceptance_rate: float = 0.8
    pass_seconds: float = 0.0
    seconds_per_token: float = 0.0

    def get_successor(self, token_id, rank=0):
        if self.is_branching:
            return int(_hash_to_fraction(token_id, rank) * self.token_count)
        return (5 * token_id + 1 + rank) % self.token_count

    def compute_top_tokens(self, token_id, position):
        rows, boundaries = self._get_rows(token_id)
        return rows[bisect_right(boundaries, _hash_to_fraction(token_id, 4 + position))] if boundaries else rows[0]

    @cached_property
    def _get_rows(self):
        """`_compute_rows` with a cache, so that a pass takes almost no CPU time."""
        return cache(self._compute_rows)

    def _compute_rows(self, token_id):
        """Return the possible top tokens after `token_id`, and the cumulative probabilities between them."""
        successors = [self.get_successor(token_id, rank) for rank in range(4)]
        if not self.is_branching:
            if self.is_draft and _hash_to_fraction(token_id, 0) >= self.acceptance_rate:
                successors.reverse()
                successors[-1] = self.get_successor(token_id, 4)
            top_prob = self.acceptance_rate if self.is_draft else 0.99
            return [list(zip(successors, (top_prob, *[NEGLIGIBLE_PROB] * 3), strict=True))], []
        probs = SUCCESSOR_PROBS[token_id % len(SUCCESSOR_PROBS)]
        ranks = range(1 if self.is_draft else 4)
        orders = [[successors[rank], *successors[:rank], *successors[rank + 1 :]] for rank in ranks]
        return [list(zip(order, probs, strict=True)) for order in orders], list(accumulate(probs[: len(ranks) - 1]))

    def generate_tokens(self, first_token_id, count):
        token_ids = [first_token_id]
        while len(token_ids) < count:
            token_ids.append(self.compute_top_tokens(token_ids[-1], len(token_ids) - 1)[0][0])
        return token_ids

    def compute_latency(self, token_count):
        return self.pass_seconds + self.seconds_per_token * (token_count - 1)

    def write_checkpoint(self, directory):
        """Write a tiny Llama whose weights are never read, a tokenizer, and this description. Return `directory`."""
        import tokenizers
        from numpy import float32, zeros
        from safetensors.numpy import save_file

        width = 8
        config = {
            "model_type": "llama",
            "architectures": ["LlamaForCausalLM"],
            "vocab_size": VOCAB_SIZE,
            "hidden_size": width,
            "intermediate_size": width,
            "num_hidden_layers": 1,
            "num_attention_heads": 1,
            "max_position_embeddings": MAX_CONTEXT,
            "tie_word_embeddings": True,
            "eos_token_id": None,
        }
        layer = "model.layers.0"
        shapes = {"model.embed_tokens": (VOCAB_SIZE, width), "model.norm": (width,)}
        shapes |= {f"{layer}.{name}_layernorm": (width,) for name in ("input", "post_attention")}
        shapes |= {f"{layer}.self_attn.{name}_proj": (width, width) for name in "qkvo"}
        shapes |= {f"{layer}.mlp.{name}_proj": (width, width) for name in ("gate", "up", "down")}
        directory.mkdir(parents=True)
        tensors = {f"{name}.weight": zeros(shape, float32) for name, shape in shapes.items()}
        save_file(tensors, directory / "model.safetensors")
        (directory / "config.json").write_text(json.dumps(config))
        (directory / MODEL_FILE).write_text(json.dumps(asdict(self)))
        vocab = {f"w{token_id}": token_id for token_id in range(VOCAB_SIZE)}
        tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocab, unk_token="w0"))
        tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
        tokenizer.save(str(directory / "tokenizer.json"))
        return directory


class WallClock:
    def __init__(self):
        self.get_time = time.monotonic
        self._spins = has_spare_cores()

    def wait_until(self, end_time):
        while (remaining_seconds := end_time - time.monotonic()) > 0:
            if not self._spins:
                time.sleep(remaining_seconds)


class SimulatedPass:
    """A PendingPass, which is also its own ForwardOutput."""

    def __init__(self, backend, end_time):
        self.top_tokens = []  # by row
        self._backend = backend
        self._end_time = end_time

    def wait(self):
        assert self._backend.pending_passes.popleft() is self
        self._backend.clock.wait_until(self._end_time)
        return self

    def get_argmax(self, row):
        return self.top_tokens[row][0][0]

    def get_top_tokens(self, row):
        return self.top_tokens[row]


class SimulatedBackend:
    """It has the limits of the cuda backend, and asserts that every pass is within them."""

    def __init__(self, model, slot_count=1, clock=None):
        self.limits = BackendLimits(
            slot_count=slot_count,
            max_context=MAX_CONTEXT,
            kv_cache_tokens=slot_count * MAX_CONTEXT,
            page_size=64,
            max_batched_tokens=2048,
            memory_bound_tokens=64,
            vocab_size=VOCAB_SIZE,
            default_max_draft_tokens=63,
            max_span_tokens=2048,
            max_logits_rows=512,
            max_tree_tokens=256,
        )
        self.clock = clock or WallClock()
        self.pending_passes = deque()
        self._model = model
        self._last_pass = None
        self._idle_time = 0.0  # when the device will have run all pending passes

    def forward(self, spans):
        return self.launch_forward(spans).wait()

    def launch_forward(self, spans):
        token_count = sum(span.num_scheduled_tokens for span in spans)
        self._idle_time = max(self._idle_time, self.clock.get_time()) + self._model.compute_latency(token_count)
        assert len(self.pending_passes) < MAX_PENDING_PASSES
        assert token_count <= self.limits.max_batched_tokens
        assert sum(span.num_logits for span in spans) <= self.limits.max_logits_rows
        new_pass = SimulatedPass(self, self._idle_time)
        for span in spans:
            new_pass.top_tokens += self._compute_rows(span)
        self.pending_passes.append(new_pass)
        self._last_pass = new_pass
        return new_pass

    def _compute_rows(self, span):
        end = len(span.token_ids)
        positions = range(span.start, span.start + end)
        if span.parent_indices:
            assert span.num_computed_tokens + span.num_logits <= self.limits.max_tree_tokens
            positions = {ROOT_INDEX: span.start - 1}
            for index, parent_index in enumerate(span.parent_indices):
                positions[index] = positions[parent_index] + 1
        return [
            self._model.compute_top_tokens(self._resolve_token(span.token_ids[index]), positions[index])
            for index in range(end - span.num_logits, end)
        ]

    def _resolve_token(self, token_id):
        if token_id >= 0:
            return token_id
        row, rank = decode_token_reference(token_id)
        return self._last_pass.top_tokens[row][rank][0]

    def can_allocate(self, spans):
        return True

    def get_reusable_length(self, slot, num_tokens):
        return num_tokens

    def copy_prefix(self, source_slot, slot, num_tokens):
        pass

    def compact_tree(self, slot, start, node_indices):
        pass

    def free_slot(self, slot):
        pass

    def close(self):
        pass


def load_backend(spec, artifacts_directory, report_progress):
    model = SimulatedModel(**json.loads(Path(spec.path, MODEL_FILE).read_text()))
    return SimulatedBackend(model, spec.slot_count)


def _hash_to_fraction(first, second):
    """Return a pseudorandom number in [0, 1)."""
    value = (first * 0x9E3779B1 + second * 0x85EBCA77 + 1) & 0xFFFFFFFF
    for multiplier in (0x7FEB352D, 0x846CA68B):
        value = (value ^ value >> 15) * multiplier & 0xFFFFFFFF
    return (value ^ value >> 16) / 2**32
