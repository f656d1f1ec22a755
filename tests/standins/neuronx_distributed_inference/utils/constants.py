"""The dense text models, and the keys that each reads from config.json. The real table has more families."""

from neuron_standin import reject_misuse_if

from neuronx_distributed_inference.models.application_base import AttentionOptions
from neuronx_distributed_inference.models.model_base import NeuronBaseForCausalLM

SLIDING_WINDOW_MESSAGE = "rejected draft tokens would overwrite committed ones in a circular KV cache"


class NeuronLlamaForCausalLM(NeuronBaseForCausalLM):
    @staticmethod
    def _get_attention_options(config):
        reject_misuse_if(getattr(config, "sliding_window", None), SLIDING_WINDOW_MESSAGE)
        biased_modules = ("self_attn",) if getattr(config, "attention_bias", False) else ()
        return AttentionOptions(getattr(config, "head_dim", None), config.rope_scaling, biased_modules)


class NeuronMistralForCausalLM(NeuronBaseForCausalLM):
    @staticmethod
    def _get_attention_options(config):
        reject_misuse_if(config.sliding_window, SLIDING_WINDOW_MESSAGE)
        return AttentionOptions()


class NeuronQwen2ForCausalLM(NeuronBaseForCausalLM):
    @staticmethod
    def _get_attention_options(config):
        return AttentionOptions(biased_modules=("q_proj", "k_proj", "v_proj"))


class NeuronQwen3ForCausalLM(NeuronBaseForCausalLM):
    @staticmethod
    def _get_attention_options(config):
        return AttentionOptions(head_dim=config.head_dim)


MODEL_TYPES = {
    "llama": {"causal-lm": NeuronLlamaForCausalLM},
    "mistral": {"causal-lm": NeuronMistralForCausalLM},
    "qwen2": {"causal-lm": NeuronQwen2ForCausalLM},
    "qwen3": {"causal-lm": NeuronQwen3ForCausalLM},
}
