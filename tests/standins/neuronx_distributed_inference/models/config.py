"""The subset of the real keywords that the stand-in implements. The real classes ignore an unknown keyword."""

import os

import torch
from neuron_standin import reject_misuse_if
from neuron_standin.machine import get_machine


class OnDeviceSamplingConfig:
    def __init__(self, **options):
        greedy_options = {"do_sample": False, "top_k": 1, "dynamic": False}
        reject_misuse_if(greedy_options | options != greedy_options, f"unknown keywords, or not greedy: {options}")
        vars(self).update(greedy_options)


class NeuronConfig:
    def __init__(self, **options):
        batch_size = options.get("batch_size", 1)
        seq_len = options.get("seq_len", 128)
        defaults = {
            "batch_size": batch_size,
            "ctx_batch_size": batch_size,
            "is_continuous_batching": False,
            "seq_len": seq_len,
            "max_context_length": seq_len,
            "speculation_length": 0,
            "enable_bucketing": False,
            "context_encoding_buckets": None,
            "token_generation_buckets": None,
            "token_generation_batches": None,
            "tp_degree": 1,
            "logical_nc_config": get_machine().logical_nc_config,
            "torch_dtype": torch.bfloat16,
            "on_cpu": False,
            "on_device_sampling_config": None,
            "output_logits": False,
            "quantized": False,
            "quantized_checkpoints_path": None,
            "quantization_type": "per_tensor_symmetric",
            "quantization_dtype": "int8",
            "modules_to_not_convert": None,
            "save_sharded_checkpoint": False,
            "skip_warmup": False,
        }
        unknown_keywords = sorted(options.keys() - defaults)
        reject_misuse_if(unknown_keywords, f"unknown keywords: {unknown_keywords}")
        vars(self).update(defaults | options, overrides_torch_dtype="torch_dtype" in options)
        self.logical_nc_config = int(os.environ.get("NEURON_LOGICAL_NC_CONFIG", self.logical_nc_config))
        if isinstance(self.torch_dtype, str):
            self.torch_dtype = getattr(torch, self.torch_dtype)
        assert self.max_context_length <= seq_len, "max_context_length exceeds seq_len"
        assert max(self.context_encoding_buckets or [0]) <= self.max_context_length, "a context bucket is too large"
        assert max(self.token_generation_buckets or [0]) <= seq_len, "a generation bucket is too large"
        assert self.quantized_checkpoints_path or not self.quantized, "quantized_checkpoints_path is required"
        if self.token_generation_batches and self.speculation_length:
            raise ValueError("token_generation_batches does not work with speculation")
        if self.token_generation_batches or self.quantization_dtype != "int8":
            raise NotImplementedError("the stand-in has neither batch buckets nor 8-bit floats")


class InferenceConfig:
    def __init__(self, neuron_config, *, load_config, **overrides):
        self.neuron_config = neuron_config
        load_config(self)
        unknown_keywords = sorted(overrides.keys() - vars(self))
        reject_misuse_if(unknown_keywords, f"unknown keywords: {unknown_keywords}")
        vars(self).update(overrides)

    @classmethod
    def get_neuron_config_cls(cls):
        return NeuronConfig
