"""Writes the torch heads of `trained_heads` in each published layout, with random weights, and runs them in specd."""

import json

import numpy as np
import torch

from specd.backends.protocol import CheckpointReference, Span
from specd.models.heads.registry import read_head_config
from tests.support.models import edit_json, load_backend, make_spec, stack_logits
from tests.support.trained_heads import DEPTH, DFlashHead, DSparkHead, Eagle3Head, MtpHead

TARGET_LAYER_COUNT = 8  # the fewest for which EAGLE-3's default taps differ


class Eagle3Variant(Eagle3Head):
    """EAGLE-3 with other taps, and with the options that SpecForge's first layout lacks."""

    layer = "layers.0"

    def __init__(self, target_directory, taps, has_qk_norms=False, **flags):
        super().__init__(target_directory)
        self.hidden_state_indices = taps
        self.config |= flags
        self._add_matrix("fc", self.hidden_size, len(taps) * self.hidden_size)
        self._add_layer(self.layer, 2 * self.hidden_size, has_qk_norms)
        self.weights[f"{self.layer}.hidden_norm.weight"] = self.weights.pop("midlayer.hidden_norm.weight")
        if flags.get("fc_norm"):
            self._add_norms(*(f"fc_norm.{index}" for index in range(len(taps))))
        if flags.get("norm_before_fc"):
            self._add_norms("input_norm", size=len(taps) * self.hidden_size)

    def _convert_target_states(self, states):
        if self.config.get("fc_norm"):
            parts = states.split(self.hidden_size, dim=-1)
            states = torch.cat([self._normalize(f"fc_norm.{index}", part) for index, part in enumerate(parts)], dim=-1)
        if self.config.get("norm_before_fc"):
            states = self._normalize("input_norm", states)
        return self._project("fc", states)

    def _combine_inputs(self, embeddings, states):
        normalized_states = self._normalize(f"{self.layer}.hidden_norm", states)
        inputs = torch.cat([self._normalize(f"{self.layer}.input_layernorm", embeddings), normalized_states], dim=-1)
        return normalized_states if self.config.get("norm_before_residual") else states, inputs

    def _compute_outputs(self, residual):
        states, logits = super()._compute_outputs(residual)
        return self._normalize("norm", states) if self.config.get("norm_output") else states, logits


def _write_plain(head_class, *removed_keys, **changes):
    def write_head(target_directory, directory):
        head = head_class(target_directory)
        edit_json(head.save(directory) / "config.json", *removed_keys, **changes)
        return head

    return write_head


def _make_variant(*arguments, **options):
    return lambda target_directory: Eagle3Variant(target_directory, *arguments, **options)


def _write_speculators(head_class, kind, **outer_config):
    """Return a writer that moves the layer's keys into `transformer_layer_config`, and drops the other layout's."""

    def write_head(target_directory, directory):
        head = head_class(target_directory)
        config_path = head.save(directory) / "config.json"
        config = json.loads(config_path.read_text())
        for key in ("architectures", "dflash_config", "target_layer_ids", "num_target_layers"):
            config.pop(key, None)
        outer_keys = [key for key in config if key.startswith(("norm_", "markov_", "draft_", "block_"))]
        config = {key: config.pop(key) for key in outer_keys} | {"transformer_layer_config": config}
        taps_key = "eagle_aux_hidden_state_layer_ids" if kind == "eagle3" else "aux_hidden_state_layer_ids"
        config |= {"speculators_model_type": kind, taps_key: head.hidden_state_indices}
        config_path.write_text(json.dumps(config | outer_config))
        return head

    return write_head


HEAD_WRITERS = {  # by layout
    "eagle3": _write_plain(Eagle3Head),
    "eagle3, original": _write_plain(Eagle3Head, architectures=["LlamaForCausalLM"]),
    "eagle3, AngelSlim": _write_plain(Eagle3Head, architectures=["Eagle3LlamaForCausalLM"], sliding_window=4),
    "eagle3, SpecForge 3.1": _write_plain(
        _make_variant((1, 3, 6), fc_norm=True, norm_output=True),
        eagle_config={"eagle_aux_hidden_state_layer_ids": [0, 2, 5], "use_aux_hidden_state": True},
    ),
    "eagle3, speculators": _write_speculators(
        _make_variant((1, 3, 6), norm_before_residual=True, norm_before_fc=True), "eagle3"
    ),
    "eagle3, DeepSpec": _write_plain(
        _make_variant((1, 2, 4, 6, 7), has_qk_norms=True),
        architectures=["Qwen3Eagle3Model"],
        target_layer_ids=[0, 1, 3, 5, 6],
    ),
    "mtp": _write_plain(MtpHead),
    "dflash": _write_plain(DFlashHead),
    "dflash, speculators": _write_speculators(DFlashHead, "dflash", mask_token_id=1),
    "dspark": _write_plain(DSparkHead),
    "dspark, speculators": _write_speculators(DSparkHead, "dspark", mask_token_id=1),
    "dspark, SpecForge": _write_plain(
        DSparkHead,
        "markov_rank",
        architectures=["DSparkDraftModel"],
        dflash_config={"projector_type": "dspark", "markov_rank": DSparkHead.markov_rank},
    ),
}


def make_head(target_directory, directory, layout="eagle3"):
    """Write a head for a target of TARGET_LAYER_COUNT layers into `directory`, and return its torch implementation.

    For "mtp", the target is a Qwen3.5 model of any depth, and `directory` gets a copy of it with the head.
    """
    return HEAD_WRITERS[layout](target_directory, directory)


def load_head(path, target_path, **fields):
    """Load the head in this process. `fields` override the defaults of its ModelSpec."""
    return load_backend(path, head_target=CheckpointReference(target_path.name, str(target_path)), **fields)


def load_tapped_target(head_path, target_path, **fields):
    head_config = read_head_config(make_spec(head_path).checkpoint, make_spec(target_path).checkpoint)
    return load_backend(target_path, tapped_layers=head_config.tapped_layers, **fields)


def compute_tapped_states(target, token_ids, chunk_size=100):
    """Prefill `token_ids` without logits, and return a row of hidden states for each."""
    chunks = []
    for start in range(0, len(token_ids), chunk_size):
        target.forward([Span(0, start, token_ids[start : start + chunk_size], num_logits=0)])
        chunks.append(target.get_hidden_states().copy())
    return np.concatenate(chunks)


def compute_head_logits(head, tapped_states, token_ids, root, start=0, depth_count=DEPTH):
    """Return [depth, vocabulary], in which row d predicts the token `root + d + 1` from `token_ids` before that.

    Slot 0 of `head` must already hold the positions before `start`.
    """
    states = head.project_states(tapped_states[start:root])
    block = head.config.block
    if block:
        block_token_ids = [0] * len(states) + [token_ids[root]] + [block.mask_token_id] * (block.size - 1)
        output = head.forward(
            [Span(0, start, block_token_ids, num_logits=block.draft_token_count, hidden_states=states)]
        )
        if block.markov:
            output = head.add_markov_term(range(depth_count), token_ids[root : root + depth_count])
        return stack_logits(output, depth_count)

    logits = []
    for end in range(root, root + depth_count):
        output = head.forward([Span(0, start, token_ids[start + 1 : end + 1], hidden_states=states)])
        logits.append(output.get_logits(0).copy())
        start, states = end, head.get_hidden_states().copy()
    return np.array(logits)


def make_random_states(head, count=200):
    return np.random.default_rng(0).standard_normal((count, head.config.projection.input_size), np.float32)


def get_relative_error(logits, expected):
    is_finite = np.isfinite(expected)
    assert np.array_equal(np.isfinite(logits), is_finite)
    return np.linalg.norm(logits[is_finite] - expected[is_finite]) / np.linalg.norm(expected[is_finite])
