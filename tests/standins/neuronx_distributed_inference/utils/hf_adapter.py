import torch
from neuron_standin.checkpoint import read_config


def load_pretrained_config(model_path_or_name):
    def load_config(config):
        values = read_config(model_path_or_name)
        legacy_dtype = values.pop("torch_dtype", None)
        dtype = values.pop("dtype", legacy_dtype)
        if dtype and not config.neuron_config.overrides_torch_dtype:
            config.neuron_config.torch_dtype = getattr(torch, dtype)
        vars(config).update(values)

    return load_config
