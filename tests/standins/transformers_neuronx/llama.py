"""The prefill, decode and verify passes, with the real library's padding and graph selection."""

import bisect

import torch
from neuron_standin import reject_misuse_if, runtime
from torch.nn import functional

from transformers_neuronx.base import NeuronModelBase


def _find_bucket(buckets, size):
    """Return the first bucket that fits `size`, else the last. Like the real search, it assumes a sorted list."""
    return buckets[bisect.bisect_left(buckets, size, hi=len(buckets) - 1)]


class LlamaForSampling(NeuronModelBase):
    def __call__(self, input_ids, cache_ids=None, start_ids=None):
        self._validate_call(cache_ids, start_ids)
        if input_ids.shape[1] == 1:
            logits = self._decode(input_ids, cache_ids, start_ids)
        else:
            logits = self._prefill(input_ids, cache_ids, start_ids)
        return logits.argmax(1, keepdim=True).int() if self.neuron_config.on_device_generation else logits

    forward = __call__

    def speculative_forward(self, input_ids, cache_ids=None, start_ids=None, speculation_length=None):
        self._validate_call(cache_ids, start_ids)
        batch_size, query_length = input_ids.shape
        enabled_lengths = [length for length, _ in self._enabled_verify_shapes]
        enabled_batch_sizes = [size for _, size in self._enabled_verify_shapes]
        assert speculation_length is not None, "without speculation_length, the single-token graph gets K tokens"
        assert batch_size in enabled_batch_sizes, f"no verify graph has B = {batch_size}"
        assert query_length <= self.context_buckets[-1], "K exceeds the largest context bucket"
        is_ambiguous = query_length == 1 or cache_ids[0, 0] == 0
        reject_misuse_if(is_ambiguous, "this verify pass would be prepared as another kind of pass")

        # The real library searches an unsorted set for the padded length, so that can differ from the graph's length.
        padded_length = _find_bucket(list(set(enabled_lengths)), query_length)
        graph_length = _find_bucket(enabled_lengths, query_length)
        if query_length > padded_length:
            raise RuntimeError(f"{query_length} tokens do not fit in the selected K = {padded_length}")
        shape_text = f"K = {graph_length} and B = {batch_size}"
        if (graph_length, batch_size) not in self._loaded_verify_shapes:
            raise TypeError(f"no graph for {shape_text} was enabled before to_neuron()")
        assert batch_size <= graph_length <= padded_length, f"input shape mismatch for {shape_text}"

        padding = (0, padded_length - query_length)
        token_ids = functional.pad(input_ids, padding)
        positions = functional.pad(cache_ids, padding, value=self.context_buckets[-1] - 1)
        self._validate_positions(positions)
        read_slots = torch.arange(batch_size) if batch_size == self.config.batch_size else start_ids
        runtime.log_call(f"verify {batch_size} {graph_length}")
        logits = self._run_graph(token_ids[:, :graph_length], positions[:, :graph_length], read_slots, start_ids)
        return logits.argmax(2).int() if self.neuron_config.on_device_generation else logits.permute(1, 2, 0)

    def _validate_call(self, cache_ids, start_ids):
        if self._model is None:
            raise ValueError("called before to_neuron()")
        assert cache_ids.ndim == 2, "cache_ids must have two dimensions"
        assert start_ids is not None and start_ids.shape == cache_ids.shape[:1], "start_ids must be [B]"
        slots = start_ids.tolist()
        valid_slots = set(slots) & set(range(self.config.batch_size))
        reject_misuse_if(len(valid_slots) < len(slots), f"start_ids has duplicate or invalid slots: {slots}")

    def _validate_positions(self, positions):
        reject_misuse_if(positions.min() < 0, "a position is negative")
        if positions.max() >= self.token_buckets[-1]:
            raise StopIteration  # as the real search for a bucket does

    def _prefill(self, input_ids, cache_ids, start_ids):
        batch_size, num_tokens = input_ids.shape
        assert cache_ids[0, 0] == 0, "several tokens must start at position 0"
        assert num_tokens <= self.context_buckets[-1], f"{num_tokens} tokens exceed the largest context bucket"
        expected_positions = [list(range(num_tokens))] * batch_size
        reject_misuse_if(cache_ids.tolist() != expected_positions, "a prefill's positions must be 0..n-1")
        bucket = _find_bucket(self.context_buckets, num_tokens)
        logits = []
        for token_ids, positions, slot in zip(input_ids, cache_ids, start_ids.tolist(), strict=True):
            runtime.log_call(f"prefill {num_tokens}")
            logits.append(self._model.prefill(token_ids, positions, slot, bucket))
        return torch.stack(logits)

    def _decode(self, input_ids, cache_ids, start_ids):
        """Run all slots. A slot that `start_ids` omits gets token 0 at position 0."""
        if input_ids.dtype != cache_ids.dtype:
            raise RuntimeError("input_ids and cache_ids must have the same dtype")
        self._validate_positions(cache_ids)
        slots = torch.arange(self.config.batch_size)
        token_ids = input_ids.new_zeros(len(slots), 1)
        positions = cache_ids.new_zeros(len(slots), 1)
        token_ids[start_ids] = input_ids
        positions[start_ids] = cache_ids
        runtime.log_call("decode")
        return self._run_graph(token_ids, positions, slots, slots)[start_ids, 0]

    def _run_graph(self, token_ids, positions, read_slots, write_slots):
        starts = positions.amin(dim=1, keepdim=True)
        cache_mask = torch.arange(starts.max()) < starts
        return self._model.decode(token_ids, positions, cache_mask, read_slots, write_slots)
