"""The steps before a model's first forward pass: construction, compilation, saving and loading."""

import hashlib
import json
import multiprocessing
from pathlib import Path
from types import SimpleNamespace

import torch
from neuron_standin import checkpoint, reject_misuse_if, runtime
from neuron_standin.model import StandinModel, make_default_buckets

DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
GRAPH_CONFIG_KEYS = (
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
    "num_hidden_layers",
    "vocab_size",
    "rms_norm_eps",
    "rope_theta",
    "rope_scaling",
)


def _wrap_int_in_list(sizes):
    return [sizes] if isinstance(sizes, int) else sizes


class NeuronModelBase:
    def __init__(
        self,
        config,
        *,
        n_positions=2048,
        batch_size=1,
        amp="f32",
        tp_degree=2,
        context_length_estimate=None,
        neuron_config=None,
    ):
        if not (neuron_config and neuron_config.continuous_batching):
            raise NotImplementedError("the stand-in supports only continuous batching")
        slot_count = neuron_config.continuous_batching.batch_size_for_shared_caches
        assert batch_size == slot_count, "batch_size differs from batch_size_for_shared_caches"
        self.token_buckets = sorted(n_positions) if isinstance(n_positions, list) else make_default_buckets(n_positions)
        default_context_buckets = [size // 2 for size in self.token_buckets]
        self.context_buckets = sorted(_wrap_int_in_list(context_length_estimate) or default_context_buckets)
        assert self.context_buckets[-1] <= self.token_buckets[-1], "a context bucket exceeds n_positions"
        if checkpoint.get_rope_type(config.rope_scaling) not in ("default", "llama3"):
            raise ValueError(f"unsupported rope scaling: {config.rope_scaling}")
        reject_misuse_if(config.hidden_act != "silu", f"silu would be used instead of {config.hidden_act}")
        # As in the real library, a change to `self.config` takes effect if it precedes the building of the graphs.
        self.config = SimpleNamespace(**{key: getattr(config, key) for key in GRAPH_CONFIG_KEYS})
        vars(self.config).update(n_positions=n_positions, batch_size=batch_size, amp=amp, tp_degree=tp_degree)
        self.neuron_config = neuron_config
        self._dtype = DTYPES[amp]
        self._enabled_verify_shapes = []  # each (K, B)
        self._loaded_verify_shapes = []
        self._model_directory = None
        self._artifacts_directory = None
        self._compiled_files = None
        self._model = None

    @classmethod
    def from_pretrained(cls, pretrained_model_path, **options):
        model = cls(SimpleNamespace(**checkpoint.read_config(pretrained_model_path)), **options)
        model._model_directory = pretrained_model_path
        return model

    def enable_speculative_decoder(self, speculation_length, batch_sizes=None):
        for query_length in _wrap_int_in_list(speculation_length):
            for batch_size in _wrap_int_in_list(batch_sizes or self.config.batch_size):
                self._enabled_verify_shapes.append((query_length, batch_size))

    def cpu_compile(self):
        self._build_model()
        self._compile_graphs()

    def save(self, directory):
        if not self._compiled_files:
            raise AttributeError("cannot save before compiling")
        Path(directory).mkdir(parents=True, exist_ok=True)
        for name in self._compiled_files:
            Path(directory, name).write_text(name)

    def load(self, directory):
        self._artifacts_directory = directory

    def to_neuron(self):
        runtime.start_runtime(self.config.tp_degree)
        model = self._build_model()
        if self._artifacts_directory is None:
            self._compile_graphs()
        else:
            for name in self._list_graph_files():
                if Path(self._artifacts_directory, name).read_text() != name:
                    raise RuntimeError(f"{name} is damaged")
            self._compiled_files = self._list_graph_files()
        self._model = model
        self._loaded_verify_shapes = list(self._enabled_verify_shapes)

    def _build_model(self):
        """The real graphs are built from the loaded weights, so even `cpu_compile` reads the checkpoint."""
        config = self.config
        reject_misuse_if(self._compiled_files, "a model's layers would be added a second time")
        for query_length, _ in self._enabled_verify_shapes:
            is_ambiguous = query_length == 1 or query_length in self.token_buckets
            reject_misuse_if(is_ambiguous, f"K = {query_length} would be built as another kind of graph")
            if query_length > self.token_buckets[0]:
                raise NotImplementedError(f"K = {query_length} exceeds the smallest n_positions bucket")
        weights = checkpoint.read_weights(self._model_directory)
        weights.setdefault(checkpoint.LM_HEAD_WEIGHT, weights[checkpoint.EMBEDDING_WEIGHT])
        weights = checkpoint.cast_weights(weights, self._dtype)
        has_ignored_weights = any(name.endswith((".bias", "q_norm.weight")) for name in weights)
        reject_misuse_if(has_ignored_weights, "some weights would be ignored")
        assert len(weights["model.layers.0.self_attn.q_proj.weight"]) == config.hidden_size, "head_dim is ignored"
        if quantization := self.neuron_config.quant:
            reject_misuse_if(quantization.dequant_dtype != config.amp, "dequant_dtype differs from amp")
            skipped_modules = ["lm_head"] if quantization.quantize_attn else ["lm_head", "self_attn"]
            weights = checkpoint.quantize_weights(weights, skipped_modules)
        head_dim = config.hidden_size // config.num_attention_heads
        return StandinModel(config, weights, head_dim, config.batch_size, self.token_buckets[-1], config.rope_scaling)

    def _compile_graphs(self):
        assert not multiprocessing.current_process().daemon, "daemonic processes are not allowed to have children"
        graph_count = len(self._list_graph_files())
        runtime.log_compiler_count(min(graph_count, self.neuron_config.compilation_worker_count or graph_count))
        runtime.run_compiler(f"transformers-neuronx {self._model_directory}")
        self._compiled_files = self._list_graph_files()

    def _list_graph_files(self):
        """Return a file name for each graph: a hash of all that the graph depends on, which excludes the weights."""
        settings = vars(self.config) | vars(self.neuron_config) | {"compilation_worker_count": 0, "n_positions": 0}
        graph_shapes = [(bucket, bucket, 1) for bucket in self.context_buckets]
        for bucket in self.token_buckets:
            graph_shapes += [(bucket, *shape) for shape in [(1, 0), *self._enabled_verify_shapes]]
        keys = [json.dumps([settings, shape], default=vars, sort_keys=True) for shape in graph_shapes]
        return [hashlib.sha256(key.encode()).hexdigest()[:20] + ".neff" for key in keys]
