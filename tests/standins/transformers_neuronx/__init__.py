"""A stand-in for transformers-neuronx 0.13 with continuous batching. See neuron_standin."""

from transformers_neuronx.config import ContinuousBatchingConfig, GenerationConfig, NeuronConfig, QuantizationConfig
from transformers_neuronx.llama import LlamaForSampling

__all__ = ["ContinuousBatchingConfig", "GenerationConfig", "LlamaForSampling", "NeuronConfig", "QuantizationConfig"]
__version__ = "0.13.0"
