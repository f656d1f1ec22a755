"""The steps before a model's first forward pass: quantization, compilation, saving and loading."""

import concurrent.futures
import copy
import json
import os
import shutil
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import torch
from neuron_standin import checkpoint, reject_misuse_if, runtime
from neuron_standin.checkpoint import EMBEDDING_WEIGHT, LM_HEAD_WEIGHT
from neuron_standin.machine import get_machine
from neuron_standin.model import StandinModel
from safetensors.torch import load_file, save_file

from neuronx_distributed_inference.models.config import InferenceConfig, NeuronConfig

NON_GRAPH_OPTIONS = ("quantized_checkpoints_path", "save_sharded_checkpoint", "skip_warmup", "overrides_torch_dtype")


class AttentionOptions(NamedTuple):
    """The values that a family reads from config.json. It ignores the keys for the fields that it leaves unset."""

    head_dim: int | None = None
    rope_scaling: dict | None = None
    biased_modules: tuple[str, ...] = ()


def _validate_chip():
    """The stand-in has a version only if a test puts a dist-info directory on the path."""
    chip_type = get_machine().chip_type
    for distribution in metadata.distributions(name="neuronx-distributed-inference"):
        is_before_0_9 = int(distribution.version.split(".")[1]) < 9
        unsupported_chip_types = ("trn3",) if is_before_0_9 else ("inf2", "trn1")
        if chip_type in unsupported_chip_types:
            raise RuntimeError(f"version {distribution.version} cannot compile for {chip_type}")


class NeuronApplicationBase:
    def __init__(self, model_path, config):
        self.model_path = model_path
        self.config = config
        self.neuron_config = config.neuron_config
        self.models = []
        self._traced_config = copy.deepcopy(config)  # later changes to `config` do not affect the graphs

    @staticmethod
    def _get_attention_options(config):
        raise NotImplementedError

    @classmethod
    def get_config_cls(cls):
        return InferenceConfig

    @classmethod
    def get_neuron_config_cls(cls):
        return NeuronConfig

    @classmethod
    def save_quantized_state_dict(cls, model_path, config):
        options = config.neuron_config
        weights = checkpoint.read_weights(model_path)
        weights.setdefault(LM_HEAD_WEIGHT, weights[EMBEDDING_WEIGHT].clone())
        per_channel = {"per_channel_symmetric": True, "per_tensor_symmetric": False}[options.quantization_type]
        skipped_modules = options.modules_to_not_convert if per_channel else None
        weights = checkpoint.quantize_weights(weights, skipped_modules or (), per_channel)
        path = Path(options.quantized_checkpoints_path)
        if path.is_dir():
            save_file(weights, path / "model.safetensors")
        else:
            torch.save(weights, path)

    def compile(self, compiled_model_path):
        directory = Path(compiled_model_path)
        options = self.neuron_config
        directory.mkdir(parents=True, exist_ok=True)
        (directory / "neuron_config.json").write_text(self._serialize_graph_settings())
        scratch_directory = self._claim_scratch_directory()
        # The real library empties it. The stand-in does not empty the default one, which other programs share.
        if "BASE_COMPILE_WORK_DIR" in os.environ:
            shutil.rmtree(scratch_directory, ignore_errors=True)
            scratch_directory.mkdir(parents=True)
        self._validate_graphs()
        _validate_chip()
        with concurrent.futures.ThreadPoolExecutor() as executor:  # as ModelBuilder.trace creates it
            graph_count = sum(len(model.buckets) for model in self.models)
            runtime.log_compiler_count(min(graph_count, executor._max_workers))
            executor.submit(runtime.run_compiler, f"neuronx-distributed-inference {self.model_path}").result()
        (directory / "model.pt").write_text(self._serialize_graph_settings())
        if options.save_sharded_checkpoint:
            weights = sorted(self._read_checkpoint().items())
            (directory / "weights").mkdir(exist_ok=True)
            for rank, path in enumerate(self._list_shard_paths(directory)):
                save_file(dict(weights[rank :: options.tp_degree]), path)

    def load(self, compiled_model_path, skip_warmup=False):
        directory = Path(compiled_model_path)
        options = self.neuron_config
        compiled_settings = (directory / "model.pt").read_text()
        self._claim_scratch_directory()
        runtime.start_runtime(options.tp_degree)
        is_mismatched = compiled_settings != self._serialize_graph_settings()
        reject_misuse_if(is_mismatched, "the artifacts were built for another config")
        if options.logical_nc_config != get_machine().logical_nc_config:
            raise RuntimeError("the graphs were compiled for another logical_nc_config")
        if options.save_sharded_checkpoint:
            shards = map(load_file, self._list_shard_paths(directory))
            self._load_weights({name: tensor for shard in shards for name, tensor in shard.items()})
        else:
            self._load_weights(self._read_checkpoint())

    def to_cpu(self):
        options = self.neuron_config
        if options.speculation_length or options.torch_dtype == torch.float16:
            raise NotImplementedError("neither speculation nor float16 runs on the CPU")
        if options.tp_degree > 1:
            error_class = NotImplementedError if options.torch_dtype == torch.bfloat16 else RuntimeError
            raise error_class("tp_degree must be 1 on the CPU")
        self._validate_graphs()
        self._load_weights(self._read_checkpoint())

    def _validate_graphs(self):
        options = self.neuron_config
        self._get_attention_options(self._traced_config)  # rejects a sliding window
        if options.is_continuous_batching:
            assert options.ctx_batch_size == 1, "a prefill takes a single seq_id"
        else:
            reject_misuse_if(options.batch_size > 1, "a prefill would ignore its slot")
        is_ambiguous = options.speculation_length in [1, *self.models[0].buckets]
        reject_misuse_if(is_ambiguous, "K is the query length of another kind of graph")

    def _claim_scratch_directory(self):
        scratch_directory = Path(os.environ.get("BASE_COMPILE_WORK_DIR", "/tmp/nxd_model")).resolve()
        runtime.claim_resources(f"scratch directory {scratch_directory}")
        return scratch_directory

    def _serialize_graph_settings(self):
        config = self._traced_config
        options = {key: value for key, value in vars(config.neuron_config).items() if key not in NON_GRAPH_OPTIONS}
        settings = vars(config) | {"neuron_config": options, "target": get_machine().chip_type.replace("inf2", "trn1")}
        return json.dumps(settings, sort_keys=True, default=lambda value: getattr(value, "__dict__", str(value)))

    def _list_shard_paths(self, directory):
        ranks = range(self.neuron_config.tp_degree)
        return [directory / f"weights/tp{rank}_sharded_checkpoint.safetensors" for rank in ranks]

    def _read_checkpoint(self):
        options = self.neuron_config
        path = Path(options.quantized_checkpoints_path if options.quantized else self.model_path)
        weights = checkpoint.read_weights(path) if path.is_dir() else torch.load(path)
        attention_biases = [name for name in weights if "self_attn" in name and name.endswith("bias")]
        if any(name.removesuffix("bias") + "scale" in weights for name in attention_biases):
            raise NotImplementedError("an int8 attention layer cannot have a bias")
        kv_head_count = self.config.num_key_value_heads
        is_grouped = kv_head_count != self.config.num_attention_heads
        if is_grouped and kv_head_count % options.tp_degree and options.tp_degree % kv_head_count:
            raise RuntimeError(f"{kv_head_count} KV heads are repeated to a wrong shape for {options.tp_degree} cores")
        if self.config.tie_word_embeddings:
            is_head_quantized = "lm_head.scale" in weights
            reject_misuse_if(is_head_quantized, "the embeddings would replace the int8 lm_head, but not its scales")
            weights[LM_HEAD_WEIGHT] = weights[EMBEDDING_WEIGHT].clone()
        return checkpoint.cast_weights(weights, options.torch_dtype)

    def _load_weights(self, weights):
        config = self._traced_config
        attention = self._get_attention_options(config)
        biased_modules = attention.biased_modules
        if getattr(config, "mlp_bias", False):
            biased_modules += ("mlp",)
        used_weights = {
            name: tensor
            for name, tensor in weights.items()
            if not name.endswith(".bias") or any(module in name for module in biased_modules)
        }
        model = StandinModel(
            config,
            used_weights,
            head_dim=attention.head_dim or config.hidden_size // config.num_attention_heads,
            slot_count=self.neuron_config.batch_size,
            max_length=self.neuron_config.seq_len,
            rope_scaling=attention.rope_scaling,
            activation=config.hidden_act,
        )
        for wrapper in self.models:
            wrapper.model = model
