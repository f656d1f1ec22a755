"""The wrappers of each kind of graph, with the real library's buckets and batch handling."""

import torch
from neuron_standin import reject_misuse_if, runtime
from neuron_standin.model import make_default_buckets
from torch.nn import functional


class ModelWrapper:
    """A call returns logits, token ids or a list of both, depending on the config."""

    def __init__(self, config, buckets, max_length):
        self.config = config
        self.neuron_config = config.neuron_config
        self.model = None
        if self.neuron_config.enable_bucketing:
            self.buckets = sorted(buckets or make_default_buckets(max_length))
        else:
            self.buckets = [max_length]

    def __call__(self, input_ids, attention_mask, position_ids, seq_ids, sampling_params, prev_hidden, adapter_ids):
        if self.model is None:
            raise RuntimeError("called before load()")
        batch_size = len(input_ids)
        shapes = (len(attention_mask), position_ids.shape, seq_ids.shape, sampling_params.shape)
        if shapes != (batch_size, input_ids.shape, (batch_size,), (batch_size, 3)):
            raise ValueError(f"no graph was compiled for the shapes {shapes}")
        integer_dtypes = {tensor.dtype for tensor in (input_ids, attention_mask, position_ids, seq_ids)}
        if sampling_params.dtype != torch.float32 or integer_dtypes - {torch.int32, torch.int64}:
            raise RuntimeError("no graph was compiled for these dtypes")
        slots = seq_ids.tolist()
        valid_slots = set(slots) & set(range(self.neuron_config.batch_size))
        reject_misuse_if(len(valid_slots) < batch_size, f"seq_ids has duplicate or invalid slots: {slots}")
        logits = self._run_graph(input_ids, attention_mask, position_ids, seq_ids)
        if not self.neuron_config.on_device_sampling_config:
            return logits
        token_ids = logits.argmax(2).int().squeeze(1)
        return [token_ids, logits] if self.neuron_config.output_logits else token_ids

    def _find_bucket(self, length):
        if length > self.buckets[-1]:
            raise ValueError(f"a length of {length} exceeds the largest bucket, {self.buckets[-1]}")
        return next((bucket for bucket in self.buckets if bucket > length), self.buckets[-1])


class ContextEncodingWrapper(ModelWrapper):
    def _run_graph(self, token_ids, mask, positions, slots):
        batch_size, num_tokens = token_ids.shape
        bucket = self._find_bucket(mask.shape[1])
        expected_positions = [list(range(num_tokens))] * batch_size
        reject_misuse_if(positions.tolist() != expected_positions, "position 0 makes every row a prefill of its slot")
        reject_misuse_if(
            mask.shape[1] != num_tokens, "the mask selects the bucket, so it must have the prompt's length"
        )
        # One padding token represents all of them. Its position, 1, is above that of a single-token prompt.
        padding = (0, min(1, bucket - num_tokens))
        token_ids = functional.pad(token_ids, padding, value=self.config.pad_token_id or 0)
        positions = functional.pad(positions, padding, value=1)
        logits = []
        for row, slot in enumerate(slots.tolist()):
            runtime.log_call(f"prefill {num_tokens}")
            logits.append(self.model.prefill(token_ids[row], positions[row], slot, bucket))
        return torch.stack(logits)[:, None]


class GenerationWrapper(ModelWrapper):
    def _run_graph(self, token_ids, mask, positions, slots):
        slot_count = self.neuron_config.batch_size
        speculation_length = self.neuron_config.speculation_length
        self._find_bucket(mask.shape[1] + speculation_length)  # raises ValueError if there is none
        if token_ids.shape[1] != (speculation_length or 1):
            raise ValueError(f"no graph was compiled for a query length of {token_ids.shape[1]}")
        is_out_of_range = positions.min() < 0 or positions.max() >= self.neuron_config.seq_len
        reject_misuse_if(is_out_of_range, "a position is outside the KV cache")
        runtime.log_call(f"verify {slot_count} {speculation_length}" if speculation_length else "decode")
        all_slots = torch.arange(slot_count)
        if len(token_ids) == slot_count:  # row i is slot i, regardless of `slots`
            return self.model.decode(token_ids, positions, mask.bool(), all_slots, all_slots)
        source_rows = torch.zeros_like(all_slots)  # each omitted slot gets a copy of row 0
        source_rows[slots] = torch.arange(len(slots))
        cache_mask = mask[source_rows].bool()
        logits = self.model.decode(token_ids[source_rows], positions[source_rows], cache_mask, all_slots, all_slots)
        return logits[slots]
