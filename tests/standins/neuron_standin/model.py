"""A Llama-style decoder in float32 with a fixed KV cache for each slot. It replaces the compiled graphs."""

import math

import torch
from torch.nn import functional

from neuron_standin.checkpoint import EMBEDDING_WEIGHT, get_rope_type, get_scale_name

# An unwritten key is zero, so that every query attends to it. Its large value then corrupts the result.
UNWRITTEN_KEY_AND_VALUE = torch.tensor([0.0, 1e4]).view(2, 1, 1, 1)


class StandinModel:
    def __init__(self, config, weights, head_dim, slot_count, max_length, rope_scaling=None, activation="silu"):
        self.weights = {
            name: tensor.float() * weights.get(get_scale_name(name), 1)
            for name, tensor in weights.items()
            if not name.endswith(".scale")
        }
        if len(self.weights["model.layers.0.self_attn.q_proj.weight"]) != config.num_attention_heads * head_dim:
            raise RuntimeError(f"the checkpoint's head_dim is not the expected {head_dim}")
        self.head_dim = head_dim
        self.norm_epsilon = config.rms_norm_eps
        self.activation = getattr(functional, activation)
        self.rope_frequencies = _compute_rope_frequencies(head_dim, config.rope_theta, rope_scaling)
        cache_shape = (config.num_hidden_layers, slot_count, 2, max_length, config.num_key_value_heads, head_dim)
        self.kv_cache = UNWRITTEN_KEY_AND_VALUE.expand(cache_shape).clone()

    def prefill(self, token_ids, positions, slot, bucket):
        """Return [V] logits at the highest position of the [n] tokens. Padding corrupts `slot` up to `bucket`."""
        self.kv_cache[:, slot, :, :bucket] = UNWRITTEN_KEY_AND_VALUE
        slots = torch.tensor([slot])
        empty_mask = torch.zeros(1, 0, dtype=torch.bool)
        write_positions = torch.arange(len(token_ids))[None]
        hidden = self._run_layers(token_ids[None], positions[None], empty_mask, slots, slots, write_positions)
        return self._apply_linear(hidden[0, positions.argmax()], "lm_head")

    def decode(self, token_ids, positions, cache_mask, read_slots, write_slots):
        """Return [B, K, V] logits for [B, K] tokens.

        Row i attends to the positions `cache_mask[i]` of `read_slots[i]`, and writes its KV cache to `write_slots[i]`.
        """
        hidden = self._run_layers(token_ids, positions, cache_mask, read_slots, write_slots, positions)
        return self._apply_linear(hidden, "lm_head")

    def _run_layers(self, token_ids, positions, cache_mask, read_slots, write_slots, write_positions):
        batch_size, query_length = token_ids.shape
        causal_mask = torch.ones(batch_size, query_length, query_length, dtype=torch.bool).tril()
        mask = torch.cat([cache_mask[:, None].expand(-1, query_length, -1), causal_mask], dim=2)[:, None]
        angles = positions[:, :, None, None] * self.rope_frequencies
        rotation = torch.polar(torch.ones_like(angles), angles)
        hidden = functional.embedding(token_ids, self.weights[EMBEDDING_WEIGHT])
        for layer_index, layer_cache in enumerate(self.kv_cache):  # [slot, key or value, position, head, head_dim]
            layer = f"model.layers.{layer_index}"
            normalized = self._apply_norm(hidden, f"{layer}.input_layernorm")
            query = _apply_rope(self._project_heads(normalized, f"{layer}.self_attn.q"), rotation)
            key = _apply_rope(self._project_heads(normalized, f"{layer}.self_attn.k"), rotation)
            value = self._project_heads(normalized, f"{layer}.self_attn.v")
            new_states = torch.stack([key, value], dim=1)
            cached_states = layer_cache[read_slots, :, : cache_mask.shape[1]]
            keys, values = torch.cat([cached_states, new_states], dim=2).transpose(2, 3).unbind(1)
            layer_cache[write_slots[:, None], :, write_positions] = new_states.transpose(1, 2)
            output = functional.scaled_dot_product_attention(query.transpose(1, 2), keys, values, mask, enable_gqa=True)
            hidden = hidden + self._apply_linear(output.transpose(1, 2).flatten(2), f"{layer}.self_attn.o_proj")

            normalized = self._apply_norm(hidden, f"{layer}.post_attention_layernorm")
            gate = self._apply_linear(normalized, f"{layer}.mlp.gate_proj")
            up = self._apply_linear(normalized, f"{layer}.mlp.up_proj")
            hidden = hidden + self._apply_linear(self.activation(gate) * up, f"{layer}.mlp.down_proj")
        return self._apply_norm(hidden, "model.norm")

    def _project_heads(self, hidden, prefix):
        heads = self._apply_linear(hidden, f"{prefix}_proj").unflatten(-1, (-1, self.head_dim))
        return self._apply_norm(heads, f"{prefix}_norm") if f"{prefix}_norm.weight" in self.weights else heads

    def _apply_linear(self, hidden, module):
        return functional.linear(hidden, self.weights[f"{module}.weight"], self.weights.get(f"{module}.bias"))

    def _apply_norm(self, hidden, module):
        return functional.rms_norm(hidden, hidden.shape[-1:], self.weights[f"{module}.weight"], self.norm_epsilon)


def _apply_rope(heads, rotation):
    rotated = torch.complex(*heads.chunk(2, dim=-1)) * rotation
    return torch.cat([rotated.real, rotated.imag], dim=-1)


def _compute_rope_frequencies(head_dim, theta, rope_scaling):
    frequencies = theta ** -(torch.arange(0, head_dim, 2) / head_dim)
    rope_type = get_rope_type(rope_scaling)
    if rope_type == "default":
        return frequencies
    if rope_type != "llama3":
        raise NotImplementedError(f"the stand-in has no {rope_type} rope scaling")
    period_counts = rope_scaling["original_max_position_embeddings"] * frequencies / math.tau
    low_factor = rope_scaling["low_freq_factor"]
    high_factor = rope_scaling["high_freq_factor"]
    unscaled_fraction = ((period_counts - low_factor) / (high_factor - low_factor)).clamp(0, 1)
    return torch.lerp(frequencies / rope_scaling["factor"], frequencies, unscaled_fraction)


def make_default_buckets(max_length):
    """Return the powers of two from 128 that are below `max_length`, followed by `max_length`."""
    return [128 << exponent for exponent in range(12) if 128 << exponent < max_length] + [max_length]
