"""Implements the Backend protocol on a transformers model with a recurrent state, which cannot be rolled back.

Each slot has a cache object of transformers, which can only be extended. Sequences run one at a time.
"""

import copy
import inspect
import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from specd.backends.page_allocator import round_up_to_pages
from specd.backends.protocol import ModelSpec, Span
from specd.backends.torch.limits import create_limits
from specd.backends.torch.self_test import make_test_sequence, validate_suffix_logits
from specd.backends.torch_logits import TorchLogitsOutput, VocabularyMask
from specd.errors import ModelError
from specd.utils.formatting import get_first_line

CACHE_PARAMETERS = ("cache", "past_key_values", "cache_params", "state")  # the name depends on the model and version

log = logging.getLogger("specd")


@dataclass(slots=True)
class SlotState:
    hf_cache: Any = None
    length: int = 0  # the number of tokens in `hf_cache`


class RecurrentBackend:
    def __init__(self, spec: ModelSpec, model: Any) -> None:
        self._device = spec.device
        self._model = model
        self._forward_parameters = inspect.signature(model.forward).parameters
        self._slots = [SlotState() for _ in range(spec.slot_count)]
        self._vocabulary_mask = VocabularyMask(spec.vocabulary, model.config.get_text_config().vocab_size, spec.device)
        self.limits = replace(create_limits(spec, self._vocabulary_mask.vocab_size), supports_rollback=False)
        # Whether one call can continue a cache by several tokens. Some models then restart from an empty state.
        self._supports_chunks = True
        self._select_prefill_mode(spec)

    @torch.no_grad()
    def forward(self, spans: Sequence[Span]) -> TorchLogitsOutput:
        logits = []
        for span in spans:
            assert span.start + len(span.token_ids) <= self.limits.max_context
            if span.start == 0:
                self.free_slot(span.slot)
            assert span.start == self._slots[span.slot].length
            logits.append(self._extend_state(self._slots[span.slot], span.token_ids, span.num_logits))
        return TorchLogitsOutput(torch.cat(logits), self._vocabulary_mask)

    def can_allocate(self, spans: Sequence[Span]) -> bool:
        lengths = [state.length for state in self._slots]
        for span in spans:
            lengths[span.slot] = span.start + len(span.token_ids)
        return sum(map(round_up_to_pages, lengths)) <= self.limits.kv_cache_tokens

    def get_reusable_length(self, slot: int, num_tokens: int) -> int:
        length = self._slots[slot].length
        return length if length <= num_tokens else 0

    def copy_prefix(self, source_slot: int, slot: int, num_tokens: int) -> None:
        assert num_tokens in (0, self._slots[source_slot].length)
        if num_tokens == 0:
            self.free_slot(slot)
        elif slot != source_slot:
            self._slots[slot] = copy.deepcopy(self._slots[source_slot])

    def compact_tree(self, slot: int, start: int, node_indices: Sequence[int]) -> None:
        pass  # there are no draft tokens

    def free_slot(self, slot: int) -> None:
        self._slots[slot] = SlotState()

    def close(self) -> None:
        pass  # torch's thread pool belongs to the process

    def _extend_state(self, state: SlotState, token_ids: Sequence[int], num_logits: int) -> Tensor:
        """Append `token_ids` to `state`, and return their last logits, with shape [num_logits, model_vocab_size]."""
        chunk_size = len(token_ids) if self._supports_chunks or not state.length else 1
        logits = []
        for start in range(0, len(token_ids), chunk_size):
            end = start + chunk_size
            row_count = min(chunk_size, max(0, end - (len(token_ids) - num_logits)))
            logits.append(self._run_model(state, token_ids[start:end], row_count))
        return torch.cat(logits)

    def _run_model(self, state: SlotState, token_ids: Sequence[int], num_logits: int) -> Tensor:
        """Do what `_extend_state` does, in one call of the model."""
        if state.hf_cache is None and self._model._supports_default_dynamic_cache():  # the others create their own
            state.hf_cache = DynamicCache(config=self._model.config)
        cache_parameter = next(name for name in CACHE_PARAMETERS if name in self._forward_parameters)
        end = state.length + len(token_ids)
        arguments = {
            "input_ids": torch.tensor([token_ids], device=self._device),
            "position_ids": torch.arange(state.length, end, device=self._device)[None],
            "logits_to_keep": max(1, num_logits),
            cache_parameter: state.hf_cache,
        }
        supported_arguments = {name: value for name, value in arguments.items() if name in self._forward_parameters}
        output = self._model(**supported_arguments, use_cache=True)
        state.hf_cache = output.get(cache_parameter, state.hf_cache)
        state.length = end
        logits: Tensor = output.logits[0]
        return logits[len(logits) - num_logits :].clone()

    @torch.no_grad()
    def _select_prefill_mode(self, spec: ModelSpec) -> None:
        """Clear `_supports_chunks` if the self-test fails with it. Raise ModelError if it fails without it too."""
        chunk_failure = self._run_self_test()
        if chunk_failure is None:
            return
        self._supports_chunks = False
        if failure := self._run_self_test():
            raise ModelError(
                f"The torch backend cannot run {spec.name}: continuing the state of a "
                f"{self._model.config.model_type} model failed: {failure}."
            )
        self.limits = replace(self.limits, memory_bound_tokens=1)
        log.warning(
            "%s prefills one token at a time after a prompt's first chunk, which is slower. Larger chunks failed: %s.",
            spec.name,
            chunk_failure,
        )

    def _run_self_test(self) -> str | None:
        """Continue a prefix after another sequence has run, and return why the logits are incorrect, or None."""
        prefix, suffix = make_test_sequence(self.limits)
        state = SlotState()
        try:
            self._extend_state(state, prefix, num_logits=0)
            self._extend_state(SlotState(), suffix[::-1], num_logits=0)
            if self._ignores_recurrent_states(copy.deepcopy(state), suffix):
                return "the model ignores its cached recurrent state"
            validate_suffix_logits(self._model, prefix, suffix, self._extend_state(state, suffix, len(suffix)))
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # a model's code can fail in any way
            return get_first_line(error)
        return None

    def _ignores_recurrent_states(self, state: SlotState, token_ids: Sequence[int]) -> bool:
        """Fill the recurrent states in `state` with NaN, and return whether `token_ids` still get finite logits.

        A comparison of logits can miss this, since a state's effect can be smaller than 16-bit rounding errors.
        """
        tensors: list[Tensor | None] = []
        for layer in getattr(state.hf_cache, "layers", ()):
            states = getattr(layer, "recurrent_states", None)
            tensors += states.values() if isinstance(states, dict) else [states]
        filled_tensors = [tensor.fill_(torch.nan) for tensor in tensors if tensor is not None]
        return bool(filled_tensors) and bool(self._extend_state(state, token_ids, num_logits=1).isfinite().all())
