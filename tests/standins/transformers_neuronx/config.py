"""The subset of the real keywords that the stand-in implements."""


class QuantizationConfig:
    def __init__(self, quant_dtype="s8", dequant_dtype="f16", quantize_method="vector_dynamic", quantize_attn=True):
        if (quant_dtype, quantize_method) != ("s8", "vector_dynamic"):
            raise NotImplementedError(f"unsupported quant_dtype {quant_dtype} or quantize_method {quantize_method}")
        self.quant_dtype = quant_dtype
        self.dequant_dtype = dequant_dtype
        self.quantize_attn = quantize_attn


class ContinuousBatchingConfig:
    def __init__(self, *, batch_size_for_shared_caches=None, max_num_seqs=None, **unknown_keywords):
        assert not unknown_keywords, f"unexpected keywords: {list(unknown_keywords)}"
        assert (batch_size_for_shared_caches is None) != (max_num_seqs is None), "set exactly one slot count"
        self.batch_size_for_shared_caches = batch_size_for_shared_caches or max_num_seqs


class GenerationConfig:
    def __init__(self, *, do_sample=False):
        if do_sample:
            raise NotImplementedError("the stand-in supports only greedy decoding")
        self.do_sample = do_sample


class NeuronConfig:
    def __init__(
        self,
        *,
        continuous_batching=None,
        quant=None,
        on_device_generation=None,
        on_device_embedding=False,
        fuse_qkv=False,
        compilation_worker_count=None,
        **unknown_keywords,
    ):
        assert not unknown_keywords, f"unexpected keywords: {list(unknown_keywords)}"
        self.continuous_batching = continuous_batching
        self.quant = quant
        self.on_device_generation = on_device_generation
        self.on_device_embedding = on_device_embedding
        self.fuse_qkv = fuse_qkv
        self.compilation_worker_count = compilation_worker_count
