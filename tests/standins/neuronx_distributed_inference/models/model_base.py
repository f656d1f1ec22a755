"""Routes a call to a graph, by its positions and its query length."""

from types import SimpleNamespace

import torch

from neuronx_distributed_inference.models.application_base import NeuronApplicationBase
from neuronx_distributed_inference.models.model_wrapper import ContextEncodingWrapper, GenerationWrapper
from neuronx_distributed_inference.modules.generation.sampling import prepare_sampling_params


class NeuronBaseForCausalLM(NeuronApplicationBase):
    def __init__(self, model_path, config):
        super().__init__(model_path, config)
        options = self.neuron_config
        self.context_encoding_model = ContextEncodingWrapper(
            self._traced_config, options.context_encoding_buckets, options.max_context_length
        )
        generation_model = GenerationWrapper(self._traced_config, options.token_generation_buckets, options.seq_len)
        self.models = [self.context_encoding_model, generation_model]
        if options.speculation_length:
            self.speculation_model = generation_model
        else:
            self.token_generation_model = generation_model

    def get_generation_model(self):
        return self.models[1]

    def forward(self, input_ids=None, seq_ids=None, attention_mask=None, position_ids=None, *, sampling_params=None):
        options = self.neuron_config
        batch_size, query_length = position_ids.shape
        if attention_mask is None and query_length == 1:
            attention_mask = (torch.arange(position_ids.max()) < position_ids).long()
        elif attention_mask is None:  # correct only for a prefill
            attention_mask = (torch.arange(query_length) <= position_ids).long()
        if seq_ids is None:
            seq_ids = torch.arange(batch_size)
        if sampling_params is None:
            sampling_params = prepare_sampling_params(options.batch_size)
        if position_ids.min() == 0:
            graph = self.context_encoding_model
        elif input_ids.shape[1] == options.speculation_length:
            graph = self.speculation_model
        else:
            graph = self.token_generation_model  # an AttributeError for a model with speculation
        result = graph(input_ids, attention_mask, position_ids, seq_ids, sampling_params, None, None)
        if not options.on_device_sampling_config:
            return SimpleNamespace(tokens=result, logits=result)
        token_ids, logits = result if options.output_logits else (result, None)
        return SimpleNamespace(tokens=token_ids, logits=logits)

    __call__ = forward
