"""The Backend protocol over the compiled forward pass."""

from collections.abc import Sequence
from pathlib import Path

from specd.backends.cpu import attention
from specd.backends.cpu.batch import ROW_COUNT, allocate_batch, fill_batch
from specd.backends.cpu.buffers import FloatArray
from specd.backends.cpu.capacity import MAX_ROWS, pad_size
from specd.backends.cpu.compiler import KERNEL_DIRECTORY
from specd.backends.cpu.formats.registry import get_weight_format
from specd.backends.cpu.forward import CpuForwardPass
from specd.backends.cpu.kv_cache import CpuKVCache
from specd.backends.cpu.layers.attention import AttentionLayers
from specd.backends.cpu.logits_scanner import CpuLogitsScanner
from specd.backends.cpu.pass_builder import CalibrationSums, PassBuilder
from specd.backends.cpu.phase_list import PhaseList
from specd.backends.cpu.recurrent_cache import CpuRecurrentCache
from specd.backends.cpu.thread_pool import KernelThreadPool
from specd.backends.cpu.top_k import CpuLogitsOutput
from specd.backends.cpu.weights import PackedWeights
from specd.backends.native import array_names
from specd.backends.native.backend import NativeBackend, add_expert_fractions, create_limits
from specd.backends.native.cache_shapes import find_delta_nets, group_kv_layers
from specd.backends.protocol import ModelSpec, Span
from specd.models.config import AttentionConfig, ModelConfig
from specd.models.registry import read_model_config
from specd.utils.hashing import compute_digest
from specd.utils.progress import ProgressCallback

DEFAULT_MAX_DRAFT_TOKENS = 47  # only a near-certain copy of earlier text reaches this length


class CpuBackendBase(NativeBackend):
    """The weights, the caches and the threads. A subclass builds the phases, and implements `forward`."""

    def __init__(self, spec: ModelSpec, model_config: ModelConfig, artifacts_directory: Path) -> None:
        self._weights = PackedWeights(artifacts_directory)
        self._kv_caches = [CpuKVCache(shape, indices, spec) for shape, indices in group_kv_layers(model_config).items()]
        delta_nets = find_delta_nets(model_config)
        self._recurrent_cache = CpuRecurrentCache(delta_nets, spec.slot_count) if delta_nets else None
        mixers = [layer.mixer for layer in model_config.layers]
        attention_configs = [mixer for mixer in mixers if isinstance(mixer, AttentionConfig)]
        self._block_sizer = attention.BlockSizer(
            group_size=max((config.query_group_size for config in attention_configs), default=1),
            kv_head_count=min((config.kv_head_count for config in attention_configs), default=1),
            thread_count=spec.thread_count,
        )
        weight_format = get_weight_format(self._weights.get_format_name(f"0.{array_names.MIXER_OUTPUT}"))
        limits = create_limits(spec, model_config, MAX_ROWS, weight_format.memory_bound_rows, DEFAULT_MAX_DRAFT_TOKENS)
        limits = add_expert_fractions(
            limits, model_config, self._weights.count_expert_bytes(), self._weights.streamed.size
        )
        super().__init__([*self._kv_caches, *filter(None, [self._recurrent_cache])], limits)

    def close(self) -> None:
        self._thread_pool.close()

    def _start_threads(self, spec: ModelSpec, phase_list: PhaseList) -> None:
        self._thread_pool = KernelThreadPool(phase_list.phases, spec.thread_count)
        _get_warm_marker_path(spec).touch()


class CpuBackend(CpuBackendBase):
    def __init__(
        self,
        spec: ModelSpec,
        artifacts_directory: Path,
        report_progress: ProgressCallback,
        calibration_sums: CalibrationSums | None = None,
    ) -> None:
        model_config = read_model_config(spec.checkpoint, "cpu")
        super().__init__(spec, model_config, artifacts_directory)
        vocab_size = self.limits.vocab_size
        masked_token_ids = [token_id for token_id in spec.vocabulary.masked_token_ids if token_id < vocab_size]
        masked_token_ids += range(vocab_size, pad_size(model_config.vocab_size))

        report_progress("preparing kernels", 0.0)
        self._batch = allocate_batch()
        builder = PassBuilder(self._weights, self._batch, spec.thread_count, calibration_sums)
        attention_layers = AttentionLayers(builder, self._kv_caches, spec.max_context)
        self._forward_pass = CpuForwardPass(
            model_config, builder, attention_layers, self._recurrent_cache, masked_token_ids, spec.tapped_layers
        )
        self._logits_output = CpuLogitsOutput(self._forward_pass.top_k_args, vocab_size, CpuLogitsScanner())
        self._start_threads(spec, builder.phase_list)

    def forward(self, spans: Sequence[Span]) -> CpuLogitsOutput:
        token_ids = self._begin_pass(spans, self.limits.vocab_size)
        fill_batch(self._batch, spans, self._block_sizer.get_rows_per_block(len(token_ids)))
        self._forward_pass.write_embeddings(token_ids)
        self._thread_pool.run_phases(self._forward_pass.get_item_counts())
        self._end_pass(spans)
        return self._logits_output

    def get_hidden_states(self) -> FloatArray:
        return self._forward_pass.taps[: self._batch.counts[ROW_COUNT]]


def has_cached_kernels(spec: ModelSpec) -> bool:
    """Return whether loading `spec` would find all its kernels in the cache."""
    return _get_warm_marker_path(spec).exists()


def _get_warm_marker_path(spec: ModelSpec) -> Path:
    target_config = spec.head_target and spec.head_target.open_checkpoint().config
    inputs = (spec.checkpoint.config, spec.weights, spec.kv_cache_dtype, bool(spec.tapped_layers), target_config)
    return KERNEL_DIRECTORY / f"{compute_digest(*inputs)}.warm"
