"""Checks each distinct block of a model against torch."""

from specd.backends.cuda.capacity import get_bucket
from specd.backends.cuda.checks.attention import validate_attention
from specd.backends.cuda.checks.delta_net import validate_delta_net
from specd.backends.cuda.checks.logits import validate_logits
from specd.backends.cuda.checks.moe import validate_mixture
from specd.backends.cuda.checks.norm import validate_embeddings, validate_gating, validate_norm
from specd.backends.cuda.layers.attention import AttentionBlock
from specd.backends.cuda.layers.delta_net import DeltaNetBlock
from specd.backends.cuda.layers.moe import MoeBlock
from specd.backends.cuda.model import CudaModel
from specd.backends.protocol import BackendLimits, Span

ATTENTION_ROW_COUNT = 150  # three pages, in wide tiles


def validate_blocks(model: CudaModel, limits: BackendLimits) -> None:
    """Raise KernelCheckError for the first kernel that is wrong. Slot 0 must be free."""
    dtype = model.loader.activation_dtype
    validate_embeddings(model.embeddings)
    validate_norm(model.config.hidden_size, dtype)
    validate_logits(model.logits)
    _validate_attention_blocks(model, min(ATTENTION_ROW_COUNT, limits.max_context, limits.kv_cache_tokens))
    # A model's delta nets all have the same sizes, and so have its mixtures.
    if nets := [layer.mixer for layer in model.layers if isinstance(layer.mixer, DeltaNetBlock)]:
        validate_delta_net(nets[0])
    if mixtures := [layer.feed_forward for layer in model.layers if isinstance(layer.feed_forward, MoeBlock)]:
        validate_mixture(mixtures[0])
    if block := model.layers[0].layer_input:
        validate_gating(block.config.output_proj.input_size, block.config.activation, dtype)


def _validate_attention_blocks(model: CudaModel, row_count: int) -> None:
    span = Span(0, 0, [0] * row_count, num_logits=0)
    for cache in model.kv_caches:
        cache.allocate(span)
    model.batch.upload_spans([span], span.token_ids)
    batch = model.batch.create_view(get_bucket(row_count))
    mixers = [layer.mixer for layer in model.layers]
    blocks = {
        (mixer.kv_layer.cache_index, mixer.config.rope, *mixer.config.qkv_proj.output_sizes): mixer
        for mixer in mixers
        if isinstance(mixer, AttentionBlock)
    }
    for block in blocks.values():
        shared_kv = None
        if block.config.kv_source_layer is not None:
            source = mixers[block.config.kv_source_layer]
            assert isinstance(source, AttentionBlock)
            shared_kv = validate_attention(source, batch, row_count)
        validate_attention(block, batch, row_count, shared_kv)
    for cache in model.kv_caches:
        cache.free_slot(0)
