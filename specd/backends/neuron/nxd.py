"""The adapter for NxD Inference."""

import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from neuronx_distributed_inference.models.config import OnDeviceSamplingConfig
from neuronx_distributed_inference.modules.generation.sampling import prepare_sampling_params
from neuronx_distributed_inference.utils.constants import MODEL_TYPES
from neuronx_distributed_inference.utils.hf_adapter import load_pretrained_config
from torch import Tensor

from specd.backends.neuron import validation
from specd.backends.neuron.backend import NeuronBackend, translate_device_errors
from specd.backends.neuron.compilers import limit_default_thread_pools
from specd.backends.neuron.staging import get_compute_precision, stage_checkpoint, validate_rope_theta
from specd.backends.protocol import ModelSpec
from specd.backends.torch_logits import TORCH_DTYPES
from specd.checkpoint.files import Checkpoint
from specd.errors import ModelError
from specd.models.hf_config import HFConfig, get_model_type, has_qkv_bias, has_tied_embeddings
from specd.utils.progress import ProgressCallback

QUANTIZED_DIRECTORY = "quantized"  # exists among the artifacts only until the weights are sharded


class NxdAdapter:
    def __init__(self, spec: ModelSpec, staged_directory: str, artifacts_directory: Path) -> None:
        graph_config = spec.graph_config
        assert graph_config
        model_class = _get_model_class(spec)
        quantization_options = {}
        if spec.weights == "int8":
            staged_config = Checkpoint(spec.name, Path(staged_directory)).config
            quantization_options = {
                "quantized": True,
                "quantized_checkpoints_path": str(artifacts_directory / QUANTIZED_DIRECTORY),
                "quantization_type": "per_channel_symmetric",
                "modules_to_not_convert": _list_unquantized_modules(staged_config) or None,
            }
        query_length = graph_config.max_draft_tokens + 1
        neuron_config = model_class.get_neuron_config_cls()(
            tp_degree=graph_config.tensor_parallel_size,
            torch_dtype=TORCH_DTYPES[get_compute_precision(spec)],
            batch_size=spec.slot_count,
            ctx_batch_size=1,
            is_continuous_batching=True,
            seq_len=graph_config.token_buckets[-1],
            max_context_length=graph_config.context_buckets[-1],
            speculation_length=query_length if graph_config.max_draft_tokens else 0,
            enable_bucketing=True,
            context_encoding_buckets=list(graph_config.context_buckets),
            token_generation_buckets=list(graph_config.token_buckets),
            on_device_sampling_config=OnDeviceSamplingConfig() if graph_config.greedy_only else None,
            save_sharded_checkpoint=True,  # otherwise every start shards the weights again
            **quantization_options,
        )
        self.config = model_class.get_config_cls()(neuron_config, load_config=load_pretrained_config(staged_directory))
        validate_rope_theta(spec, self.config)
        self.model: Any = model_class(staged_directory, self.config)
        self.query_lengths: tuple[int, ...] = (query_length,)  # a model with a verify graph has no single-token graph
        self._greedy_only = graph_config.greedy_only
        self._sampling_params_by_batch_size = {size: prepare_sampling_params(size) for size in (1, spec.slot_count)}

    def prefill(self, slot: int, token_ids: Tensor) -> Tensor:
        positions = torch.arange(token_ids.shape[1])[None]
        return self._run_model(token_ids, torch.ones_like(token_ids), positions, torch.tensor([slot]))[0]

    def decode(self, token_ids: Tensor, positions: Tensor, active_slots: Sequence[int]) -> dict[int, Tensor]:
        slots = torch.arange(len(token_ids))
        starts = positions[:, :1]
        mask_length = max(1, int(starts.max()))
        attention_mask = (torch.arange(mask_length) < starts).long()  # covers only the tokens that are already cached
        if starts.all():
            return dict(enumerate(self._run_model(token_ids, attention_mask, positions, slots)))
        # The model would route position 0 to its prefill graph, so call its generation graph directly.
        graph = self.model.get_generation_model()
        sampling_params = self._sampling_params_by_batch_size[len(slots)]
        result = graph(token_ids, attention_mask, positions, slots, sampling_params, None, None)
        return dict(enumerate(self._restore_query_axis(result)))

    def _run_model(self, token_ids: Tensor, attention_mask: Tensor, positions: Tensor, slots: Tensor) -> Tensor:
        output = self.model(
            input_ids=token_ids,
            attention_mask=attention_mask,
            position_ids=positions,
            seq_ids=slots,
            sampling_params=self._sampling_params_by_batch_size[len(slots)],
        )
        return self._restore_query_axis(output.tokens if self._greedy_only else output.logits)

    def _restore_query_axis(self, result: Tensor) -> Tensor:
        """Return `result` with a query axis, which the library drops from token ids when its length is 1."""
        return result.reshape(len(result), -1) if self._greedy_only else result


def validate_spec(spec: ModelSpec) -> None:
    _get_model_class(spec)
    validation.validate_spec(spec)
    with stage_checkpoint(spec) as staged_directory:
        NxdAdapter(spec, staged_directory, Path(staged_directory))  # reads only the config


def build_artifacts(spec: ModelSpec, artifacts_directory: Path, report_progress: ProgressCallback) -> None:
    quantized_directory = artifacts_directory / QUANTIZED_DIRECTORY
    with stage_checkpoint(spec) as staged_directory:
        adapter = NxdAdapter(spec, staged_directory, artifacts_directory)
        if spec.weights == "int8":
            report_progress("quantizing weights", 0.0)
            quantized_directory.mkdir()  # given a directory, the library writes safetensors instead of a pickle
            adapter.model.save_quantized_state_dict(staged_directory, adapter.config)
        report_progress("compiling graphs", 0.0)
        with limit_default_thread_pools(spec):
            adapter.model.compile(str(artifacts_directory))
    shutil.rmtree(quantized_directory, ignore_errors=True)


def load_backend(spec: ModelSpec, artifacts_directory: Path, report_progress: ProgressCallback) -> NeuronBackend:
    report_progress("loading onto NeuronCores", 0.0)
    with stage_checkpoint(spec) as staged_directory:
        adapter = NxdAdapter(spec, staged_directory, artifacts_directory)
        with translate_device_errors(spec):
            adapter.model.load(str(artifacts_directory))
    return NeuronBackend(spec, adapter)


def _list_unquantized_modules(hf_config: HFConfig) -> list[str]:
    """Return the names of the modules that must stay in floating point with int8 weights."""
    module_names = []
    if has_tied_embeddings(hf_config):  # the embeddings would overwrite the int8 weights, but not their scales
        module_names.append("lm_head")
    if has_qkv_bias(hf_config):  # int8 attention with biases does not compile
        module_names.append("self_attn")
    return module_names


def _get_model_class(spec: ModelSpec) -> Any:
    """Return the library's class for the model of `spec`, or raise ModelError if the installed version has none."""
    model_type = get_model_type(spec.checkpoint.config)
    model_classes = {name: tasks["causal-lm"] for name, tasks in MODEL_TYPES.items() if "causal-lm" in tasks}
    if model_type not in model_classes:
        raise ModelError(
            f"The nxd backend cannot run {spec.name}: its architecture is {model_type!r}, and this version of NxD "
            f"Inference has {', '.join(model_classes)}. The cpu and torch backends run others."
        )
    return model_classes[model_type]
