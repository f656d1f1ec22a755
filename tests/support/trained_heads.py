"""Tiny draft heads in torch, written from the published formats. They share no code with specd.

A head starts with random weights, may be trained for a few seconds, and is saved in its authors' layout. Its
`compute_logits` returns [sequence, root, depth, vocabulary]: entry [s, r, d] predicts token r + d + 1 of sequence s,
from the target's hidden states before position r and from the tokens up to position r + d.
"""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch.nn import functional

from tests.support.families import QWEN3_5, edit_text_config
from tests.support.models import edit_tensors, load_reference_model, make_model, make_random_tokens

DEPTH = 3  # the number of draft tokens after a root that a head is trained on
IGNORED_LABEL = -100
MASK_TOKEN_ID = 1
PROMPT_LENGTH = 18  # enough for a snapshot of a recurrent target
OUTPUT_LENGTH = 48
SEQUENCE_COUNT = 4
# Training stops while a head still gets some tokens wrong, so that any error in its input changes which.
TRAINING_ACCURACY = 0.7
MAX_TRAINING_STEPS = 100
# EAGLE-3's default taps are distinct from eight layers on.
LLAMA_TARGET = {"num_hidden_layers": 8, "hidden_size": 64, "num_attention_heads": 8, "num_key_value_heads": 2}
ATTENTION_CONFIG = {
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "intermediate_size": 128,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-3,
    "rope_theta": 500.0,
}


class TorchHead:
    """The layers that all kinds of head have. `weights` has the trainable tensors, by their name in the checkpoint."""

    norm_offset = 0.0  # a norm scales by this plus its weight
    has_query_gate = False
    rotary_fraction = 1.0

    def __init__(self, target_directory):
        torch.manual_seed(0)
        self.target_directory = target_directory
        self.target = load_reference_model(target_directory).requires_grad_(False)
        self.hidden_size = self.target.config.hidden_size
        self.vocab_size = self.target.config.vocab_size
        self.target_layer_count = self.target.config.num_hidden_layers
        self.config = ATTENTION_CONFIG | {
            "hidden_size": self.hidden_size,
            "vocab_size": self.vocab_size,
            "max_position_embeddings": self.target.config.max_position_embeddings,
        }
        self.weights = {}

    def compute_target_states(self, token_ids):
        """Return the head's input for `token_ids` [sequence, position], from transformers' `hidden_states`."""
        hidden_states = self.target(token_ids, output_hidden_states=True, use_cache=False).hidden_states
        return torch.cat([hidden_states[index] for index in self.hidden_state_indices], dim=-1)

    def train(self, token_ids, prompt_length):
        """Fit the weights to the tokens after the first `prompt_length` of `token_ids` [sequence, position]."""
        target_states = self.compute_target_states(token_ids)
        labels = _make_labels(token_ids, prompt_length)
        optimizer = torch.optim.Adam([weight.requires_grad_() for weight in self.weights.values()], 0.01, (0.8, 0.95))
        for _ in range(MAX_TRAINING_STEPS):
            logits = self.compute_logits(target_states, token_ids)[:, :, :DEPTH]
            if (logits.argmax(-1) == labels).sum() >= TRAINING_ACCURACY * (labels != IGNORED_LABEL).sum():
                break
            is_learnable = logits.gather(-1, labels.clamp(min=0)[..., None])[..., 0].isfinite()
            loss = functional.cross_entropy(logits.flatten(0, 2), labels.where(is_learnable, IGNORED_LABEL).flatten())
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        self.weights = {name: weight.detach() for name, weight in self.weights.items()}

    def find_correct_predictions(self, token_ids):
        """Return whether each most probable token is the one in `token_ids`, as [sequence, root, depth]."""
        logits = self.compute_logits(self.compute_target_states(token_ids), token_ids)
        return logits[:, :, :DEPTH].argmax(-1) == _make_labels(token_ids, prompt_length=0)

    def _write_checkpoint(self, directory, config, **further_tensors):
        directory.mkdir(exist_ok=True)
        (directory / "config.json").write_text(json.dumps(self.config | config))
        save_file(self.weights | further_tensors, directory / "model.safetensors", metadata={"format": "pt"})
        return directory

    def _add_matrix(self, name, output_size, input_size):
        self.weights[f"{name}.weight"] = torch.randn(output_size, input_size) * input_size**-0.5

    def _add_norms(self, *names, size=None):
        for name in names:
            self.weights[f"{name}.weight"] = 1 - self.norm_offset + 0.2 * torch.randn(size or self.hidden_size)

    def _add_layer(self, layer, input_size, has_qk_norms):
        config = self.config
        query_size = config["num_attention_heads"] * config["head_dim"]
        self._add_matrix(f"{layer}.self_attn.q_proj", query_size * (1 + self.has_query_gate), input_size)
        for name in ("k_proj", "v_proj"):
            self._add_matrix(
                f"{layer}.self_attn.{name}", config["num_key_value_heads"] * config["head_dim"], input_size
            )
        self._add_matrix(f"{layer}.self_attn.o_proj", self.hidden_size, query_size)
        for name in ("gate_proj", "up_proj"):
            self._add_matrix(f"{layer}.mlp.{name}", config["intermediate_size"], self.hidden_size)
        self._add_matrix(f"{layer}.mlp.down_proj", self.hidden_size, config["intermediate_size"])
        self._add_norms(f"{layer}.input_layernorm", f"{layer}.post_attention_layernorm")
        if has_qk_norms:
            self._add_norms(f"{layer}.self_attn.q_norm", f"{layer}.self_attn.k_norm", size=config["head_dim"])

    def _project(self, name, inputs):
        return functional.linear(inputs, self.weights[f"{name}.weight"])

    def _normalize(self, name, inputs):
        scale = self.norm_offset + self.weights[f"{name}.weight"]
        return functional.rms_norm(inputs, scale.shape, scale, self.config["rms_norm_eps"])

    def _apply_norm_and_rope(self, norm_name, heads, positions):
        """`heads` is [sequence, root, row, head, head_dim], and `positions` [root, row]."""
        if f"{norm_name}.weight" in self.weights:
            heads = self._normalize(norm_name, heads)
        pair_count = int(self.rotary_fraction * heads.shape[-1]) // 2
        angles = positions[..., None, None] * self.config["rope_theta"] ** (-torch.arange(pair_count) / pair_count)
        first, second, rest = heads.tensor_split([pair_count, 2 * pair_count], dim=-1)
        cos, sin = angles.cos(), angles.sin()
        return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=-1)

    def _compute_keys_and_values(self, layer, inputs, positions):
        """Return [key or value, sequence, root, row, head, head_dim] for `inputs` [sequence, root, row, size]."""
        shape = (self.config["num_key_value_heads"], -1)
        keys, values = (self._project(f"{layer}.self_attn.{name}_proj", inputs).unflatten(-1, shape) for name in "kv")
        keys = self._apply_norm_and_rope(f"{layer}.self_attn.k_norm", keys, positions)
        return torch.stack([keys, values]).repeat_interleave(self.config["num_attention_heads"] // shape[0], dim=-2)

    def _run_layer(self, layer, residual, inputs, positions, context, branch):
        """Return the residual stream after the layer's attention on `inputs`, and after its MLP.

        `context` has the keys and values of one row for each root, of which root r attends to those from 1 to r.
        It also attends to all of its own rows in `branch`.
        """
        head_dim = self.config["head_dim"]
        queries = self._project(f"{layer}.self_attn.q_proj", inputs)
        queries, gates = queries.unflatten(-1, (self.config["num_attention_heads"], -1)).tensor_split([head_dim], -1)
        queries = self._apply_norm_and_rope(f"{layer}.self_attn.q_norm", queries, positions) * head_dim**-0.5
        root_count = inputs.shape[1]
        mask = torch.full((root_count, root_count), -torch.inf).triu(1)
        mask[1:, 0] = -torch.inf  # no hidden state precedes the first token
        context_scores = torch.einsum("srqhd,skhd->srqhk", queries, context[0, :, :, 0]) + mask[:, None, None]
        branch_scores = (queries[:, :, :, None] * branch[0, :, :, None]).sum(-1).transpose(-1, -2)
        probs = torch.cat([context_scores, branch_scores], dim=-1).softmax(-1)
        outputs = torch.einsum("srqhk,skhd->srqhd", probs[..., :root_count], context[1, :, :, 0])
        outputs = outputs + (probs[..., root_count:].transpose(-1, -2)[..., None] * branch[1, :, :, None]).sum(-3)
        if self.has_query_gate:
            outputs = outputs * gates.sigmoid()
        residual = residual + self._project(f"{layer}.self_attn.o_proj", outputs.flatten(-2))

        inputs = self._normalize(f"{layer}.post_attention_layernorm", residual)
        activations = functional.silu(self._project(f"{layer}.mlp.gate_proj", inputs))
        activations = activations * self._project(f"{layer}.mlp.up_proj", inputs)
        return residual + self._project(f"{layer}.mlp.down_proj", activations)


class AutoregressiveHead(TorchHead):
    """A row pairs a token with the state before it: the target's at a root, and the head's own below that."""

    def compute_logits(self, target_states, token_ids, depth_count=DEPTH):
        states = self._convert_target_states(_align_with_next_token(target_states))
        logits = []
        keys_and_values = []
        for depth in range(depth_count):
            embeddings = self.target.get_input_embeddings()(token_ids.roll(-depth, dims=1))[:, :, None]
            positions = torch.arange(token_ids.shape[1])[:, None] + depth - 1
            residual, inputs = self._combine_inputs(embeddings, states)
            keys_and_values.append(self._compute_keys_and_values(self.layer, inputs, positions))
            context, branch = torch.cat(keys_and_values, dim=3).tensor_split([1], dim=3)
            residual = self._run_layer(self.layer, residual, inputs, positions, context, branch)
            states, depth_logits = self._compute_outputs(residual)
            logits.append(depth_logits)
        return torch.cat(logits, dim=2)


class Eagle3Head(AutoregressiveHead):
    """EAGLE-3 in SpecForge's layout, with the default taps. Its vocabulary lacks every tenth token."""

    layer = "midlayer"

    def __init__(self, target_directory):
        super().__init__(target_directory)
        self.hidden_state_indices = (2, self.target_layer_count // 2, self.target_layer_count - 3)
        self._is_in_vocabulary = torch.arange(self.vocab_size) % 10 != 3
        self._target_token_ids = self._is_in_vocabulary.nonzero()[:, 0]
        self._add_matrix("fc", self.hidden_size, 3 * self.hidden_size)
        self._add_layer(self.layer, 2 * self.hidden_size, has_qk_norms=False)
        self._add_norms("midlayer.hidden_norm", "norm")
        self._add_matrix("lm_head", len(self._target_token_ids), self.hidden_size)

    def save(self, directory):
        draft_vocab_size = len(self._target_token_ids)
        config = {
            "architectures": ["LlamaForCausalLMEagle3"],
            "model_type": "llama",
            "num_hidden_layers": 1,
            "draft_vocab_size": draft_vocab_size,
        }
        offsets = self._target_token_ids - torch.arange(draft_vocab_size)
        return self._write_checkpoint(directory, config, d2t=offsets, t2d=self._is_in_vocabulary)

    def _convert_target_states(self, target_states):
        return self._project("fc", target_states)

    def _combine_inputs(self, embeddings, states):
        embeddings = self._normalize("midlayer.input_layernorm", embeddings)
        return states, torch.cat([embeddings, self._normalize("midlayer.hidden_norm", states)], dim=-1)

    def _compute_outputs(self, residual):
        draft_logits = self._project("lm_head", self._normalize("norm", residual))
        logits = torch.full((*residual.shape[:-1], self.vocab_size), -torch.inf)
        return residual, logits.index_copy(-1, self._target_token_ids, draft_logits)


class MtpHead(AutoregressiveHead):
    """The MTP layer of a dense Qwen3.5 text model. It is saved within a copy of that model."""

    layer = "mtp.layers.0"
    norm_offset = 1.0
    has_query_gate = True

    def __init__(self, target_directory):
        super().__init__(target_directory)
        self.hidden_state_indices = (-1,)  # transformers has applied the final norm to this one
        target_config = self.target.config.to_dict()
        target_config |= target_config["rope_parameters"]
        self.config = {key: target_config[key] for key in self.config}
        self.rotary_fraction = target_config["partial_rotary_factor"]
        self._add_matrix("mtp.fc", self.hidden_size, 2 * self.hidden_size)
        self._add_layer(self.layer, self.hidden_size, has_qk_norms=True)
        self._add_norms("mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.norm")

    def save(self, directory):
        shutil.copytree(self.target_directory, directory, dirs_exist_ok=True)
        edit_tensors(directory, lambda tensors: tensors.update(self.weights))
        edit_text_config(directory, mtp_num_hidden_layers=1)
        return directory

    def _convert_target_states(self, target_states):
        return target_states

    def _combine_inputs(self, embeddings, states):
        embeddings = self._normalize("mtp.pre_fc_norm_embedding", embeddings)
        residual = self._project(
            "mtp.fc", torch.cat([embeddings, self._normalize("mtp.pre_fc_norm_hidden", states)], -1)
        )
        return residual, self._normalize(f"{self.layer}.input_layernorm", residual)

    def _compute_outputs(self, residual):
        states = self._normalize("mtp.norm", residual)
        return states, self.target.get_output_embeddings()(states)


class BlockHead(TorchHead):
    """One block for each root: that token, then mask tokens. It attends to itself and to the target's states."""

    layers = ("layers.0", "layers.1")

    def __init__(self, target_directory, block_size):
        super().__init__(target_directory)
        self.target_layer_ids = [0, self.target_layer_count - 2]
        self.hidden_state_indices = [layer_id + 1 for layer_id in self.target_layer_ids]
        self.config |= {
            "model_type": "qwen3",
            "num_hidden_layers": len(self.layers),
            "layer_types": ["full_attention"] * len(self.layers),
            "num_target_layers": self.target_layer_count,
            "block_size": block_size,
        }
        self._add_matrix("fc", self.hidden_size, len(self.target_layer_ids) * self.hidden_size)
        for layer in self.layers:
            self._add_layer(layer, self.hidden_size, has_qk_norms=True)
        self._add_norms("hidden_norm", "norm")

    def _run_blocks(self, target_states, token_ids, embedding_table):
        """Return the normalized output of each row of each root's block, as [sequence, root, row, hidden_size]."""
        block_size = self.config["block_size"]
        context_inputs = self._normalize("hidden_norm", self._project("fc", _align_with_next_token(target_states)))
        root_positions = torch.arange(token_ids.shape[1])[:, None]
        positions = root_positions + torch.arange(block_size)
        block_token_ids = functional.pad(token_ids[..., None], (0, block_size - 1), value=MASK_TOKEN_ID)
        residual = functional.embedding(block_token_ids, embedding_table)
        for layer in self.layers:
            inputs = self._normalize(f"{layer}.input_layernorm", residual)
            context = self._compute_keys_and_values(layer, context_inputs, root_positions - 1)
            block = self._compute_keys_and_values(layer, inputs, positions)
            residual = self._run_layer(layer, residual, inputs, positions, context, block)
        return self._normalize("norm", residual)


class DFlashHead(BlockHead):
    """DFlash in z-lab's layout. Each mask row predicts the token at its own position."""

    def __init__(self, target_directory):
        super().__init__(target_directory, block_size=DEPTH + 1)

    def compute_logits(self, target_states, token_ids):
        outputs = self._run_blocks(target_states, token_ids, self.target.get_input_embeddings().weight)
        return self.target.get_output_embeddings()(outputs[:, :, 1:])

    def save(self, directory):
        dflash_config = {"target_layer_ids": self.target_layer_ids, "mask_token_id": MASK_TOKEN_ID}
        return self._write_checkpoint(
            directory, {"architectures": ["DFlashDraftModel"], "dflash_config": dflash_config}
        )


class DSparkHead(BlockHead):
    """DSpark in DeepSpec's layout. Each row predicts the next position, with a Markov term of the token before that."""

    markov_rank = 16

    def __init__(self, target_directory):
        super().__init__(target_directory, block_size=DEPTH)
        for name in ("embed_tokens", "lm_head"):
            self._add_matrix(name, self.vocab_size, self.hidden_size)
        for name in ("markov_head.markov_w1", "markov_head.markov_w2"):
            self._add_matrix(name, self.vocab_size, self.markov_rank)

    def compute_logits(self, target_states, token_ids):
        outputs = self._run_blocks(target_states, token_ids, self.weights["embed_tokens.weight"])
        previous_token_ids = torch.stack([token_ids.roll(-depth, dims=1) for depth in range(DEPTH)], dim=-1)
        markov_states = functional.embedding(previous_token_ids, self.weights["markov_head.markov_w1.weight"])
        return self._project("lm_head", outputs) + self._project("markov_head.markov_w2", markov_states)

    def save(self, directory):
        config = {
            "architectures": ["Qwen3DSparkModel"],
            "target_layer_ids": self.target_layer_ids,
            "mask_token_id": MASK_TOKEN_ID,
            "markov_rank": self.markov_rank,
            "markov_head_type": "vanilla",
            "enable_confidence_head": False,
        }
        return self._write_checkpoint(directory, config)


HEAD_CLASSES = {"eagle3": Eagle3Head, "mtp": MtpHead, "dflash": DFlashHead, "dspark": DSparkHead}


@dataclass(frozen=True)
class TrainedHead:
    """A head that was trained on the target's greedy outputs for `prompts`. For MTP, the two directories are one."""

    model: TorchHead
    directory: Path
    target_directory: Path
    prompts: list[list[int]]


def train_head(kind, directory):
    """Write a random target and a head of `kind` that is trained for it into `directory`."""
    target_options = QWEN3_5 if kind == "mtp" else LLAMA_TARGET
    target_directory = make_model(directory / "target", dtype=torch.float32, **target_options)
    model = HEAD_CLASSES[kind](target_directory)
    prompts = torch.tensor([make_random_tokens(PROMPT_LENGTH, seed) for seed in range(SEQUENCE_COUNT)])
    options = {"attention_mask": torch.ones_like(prompts), "max_new_tokens": OUTPUT_LENGTH, "do_sample": False}
    model.train(model.target.generate(prompts, **options), PROMPT_LENGTH)
    head_directory = model.save(directory / "head")
    return TrainedHead(model, head_directory, head_directory if kind == "mtp" else target_directory, prompts.tolist())


def _align_with_next_token(target_states):
    """Return [sequence, root, 1, size], where root r has the state of position r - 1. Root 0 has no valid one."""
    return target_states.roll(1, dims=1)[:, :, None]


def _make_labels(token_ids, prompt_length):
    """Return the token that each [sequence, root, depth] predicts. A root before `prompt_length` has none."""
    labels = functional.pad(token_ids[:, 1:], (0, DEPTH), value=IGNORED_LABEL).unfold(1, DEPTH, 1).clone()
    labels[:, :prompt_length] = IGNORED_LABEL
    return labels
