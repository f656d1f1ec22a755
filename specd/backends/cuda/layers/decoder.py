"""A decoder layer: its blocks, and the norms and scales between them and the residual stream."""

from torch import Tensor

from specd.backends.cuda.kernels.norm import Update
from specd.backends.cuda.layers.attention import AttentionBlock
from specd.backends.cuda.layers.delta_net import DeltaNetBlock
from specd.backends.cuda.layers.layer_input import LayerInputBlock
from specd.backends.cuda.layers.mlp import MlpBlock
from specd.backends.cuda.layers.moe import MoeBlock
from specd.backends.cuda.residual import ResidualStream
from specd.backends.cuda.weights.loader import WeightLoader
from specd.models.config import LayerConfig, ModelConfig

Mixer = AttentionBlock | DeltaNetBlock


class DecoderLayer:
    def __init__(self, config: LayerConfig, model_config: ModelConfig, mixer: Mixer, loader: WeightLoader) -> None:
        self.mixer = mixer
        self.feed_forward = _load_feed_forward(config, loader)
        self.layer_input = LayerInputBlock(config.layer_input, loader) if config.layer_input else None
        self._mixer_norm = loader.load_norm(config.mixer_output_norm, model_config.hidden_size)
        self._feed_forward_norm = loader.load_norm(config.feed_forward_output_norm, model_config.hidden_size)
        self._residual_scale = float(model_config.residual_scale)
        self._output_scale = loader.load_vector(config.output_scale).item() if config.output_scale else 1.0

    def finish_layer(self, stream: ResidualStream, mixer_output: Tensor, layer_inputs: Tensor | None = None) -> None:
        """Add the partials `mixer_output` to `stream`, and run the other blocks."""
        scale = self._residual_scale
        stream.add_output(Update(mixer_output, self._mixer_norm, scale))
        total_scale = 1.0 if self.layer_input else self._output_scale
        stream.add_output(Update(self.feed_forward.run(stream), self._feed_forward_norm, scale, total_scale))
        if self.layer_input:
            assert layer_inputs is not None
            partials = self.layer_input.run(stream, layer_inputs)
            stream.add_output(Update(partials, self.layer_input.output_norm, scale, self._output_scale))


def _load_feed_forward(config: LayerConfig, loader: WeightLoader) -> MlpBlock | MoeBlock:
    if config.moe:
        return MoeBlock(config.moe, config.mlp, loader)
    assert config.mlp
    return MlpBlock(config.mlp, loader)
