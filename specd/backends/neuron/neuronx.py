"""The adapter for transformers-neuronx."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers_neuronx
from torch import Tensor

from specd.backends.neuron.backend import NeuronBackend, translate_device_errors
from specd.backends.neuron.compilers import get_max_compilers
from specd.backends.neuron.staging import get_compute_precision, stage_checkpoint, validate_rope_theta
from specd.backends.protocol import ModelSpec
from specd.utils.progress import ProgressCallback

AMP_BY_PRECISION = {"bf16": "bf16", "fp16": "f16", "fp32": "f32"}  # values of the library's `amp` parameter


class NeuronxAdapter:
    def __init__(self, spec: ModelSpec, staged_directory: str) -> None:
        graph_config = spec.graph_config
        assert graph_config
        amp = AMP_BY_PRECISION[get_compute_precision(spec)]
        quantization_config = None
        if spec.weights == "int8":
            quantization_config = transformers_neuronx.QuantizationConfig(quant_dtype="s8", dequant_dtype=amp)
        generation_config = None
        if graph_config.greedy_only:
            generation_config = transformers_neuronx.GenerationConfig(do_sample=False)
        batching_config = transformers_neuronx.ContinuousBatchingConfig(batch_size_for_shared_caches=spec.slot_count)
        neuron_config = transformers_neuronx.NeuronConfig(
            continuous_batching=batching_config,
            quant=quantization_config,
            on_device_generation=generation_config,
            compilation_worker_count=get_max_compilers(spec),
        )
        self.model: Any = transformers_neuronx.LlamaForSampling.from_pretrained(
            staged_directory,
            batch_size=spec.slot_count,
            tp_degree=graph_config.tensor_parallel_size,
            amp=amp,
            n_positions=list(graph_config.token_buckets),
            context_length_estimate=list(graph_config.context_buckets),
            neuron_config=neuron_config,
        )
        validate_rope_theta(spec, self.model.config)

        verify_length = graph_config.max_draft_tokens + 1
        self.query_lengths = tuple(sorted({1, verify_length}))
        self._greedy_only = graph_config.greedy_only
        # The batch size of a verify graph cannot exceed its query length.
        self._verify_batch_size = min(spec.slot_count, verify_length)
        if graph_config.max_draft_tokens:
            self.model.enable_speculative_decoder(verify_length, batch_sizes=self._verify_batch_size)

    def prefill(self, slot: int, token_ids: Tensor) -> Tensor:
        positions = torch.arange(token_ids.shape[1])[None]
        result: Tensor = self.model(token_ids, positions, torch.tensor([slot]))  # [1, 1] or [1, vocab_size]
        return result[0] if self._greedy_only else result

    def decode(self, token_ids: Tensor, positions: Tensor, active_slots: Sequence[int]) -> dict[int, Tensor]:
        slot_count, query_length = token_ids.shape
        if query_length == 1:
            result = self.model(token_ids, positions, torch.arange(slot_count))  # [slot_count, 1 or vocab_size]
            return dict(enumerate(result if self._greedy_only else result[:, None]))

        results_by_slot: dict[int, Tensor] = {}
        idle_slots = [slot for slot in range(slot_count) if slot not in active_slots]
        for offset in range(0, len(active_slots), self._verify_batch_size):
            # The last batch is padded with idle slots, and then with active slots that write the same tokens again.
            candidate_slots = [*active_slots[offset:], *idle_slots, *active_slots[:offset]]
            batch_slots = sorted(candidate_slots[: self._verify_batch_size])
            result = self.model.speculative_forward(
                token_ids[batch_slots],
                positions[batch_slots],
                torch.tensor(batch_slots),
                speculation_length=query_length,
            )
            if not self._greedy_only:
                result = result.permute(2, 0, 1)  # from [query_length, vocab_size, batch_size]
            results_by_slot.update(zip(batch_slots, result, strict=True))
        return results_by_slot


def build_artifacts(spec: ModelSpec, artifacts_directory: Path, report_progress: ProgressCallback) -> None:
    report_progress("compiling graphs", 0.0)
    with stage_checkpoint(spec) as staged_directory:
        model = NeuronxAdapter(spec, staged_directory).model
        model.cpu_compile()
        model.save(str(artifacts_directory))


def load_backend(spec: ModelSpec, artifacts_directory: Path, report_progress: ProgressCallback) -> NeuronBackend:
    report_progress("loading onto NeuronCores", 0.0)
    with stage_checkpoint(spec) as staged_directory:
        adapter = NeuronxAdapter(spec, staged_directory)
        adapter.model.load(str(artifacts_directory))
        with translate_device_errors(spec):
            adapter.model.to_neuron()
    return NeuronBackend(spec, adapter)
