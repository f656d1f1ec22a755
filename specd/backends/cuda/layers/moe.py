"""A mixture of experts, with any shared expert."""

from torch import Tensor

from specd.backends.cuda.kernels.linear import run_expert_linear, run_linear
from specd.backends.cuda.kernels.routing import MixtureVectors, route_rows, sum_experts
from specd.backends.cuda.residual import ResidualStream
from specd.backends.cuda.weights.loader import WeightLoader
from specd.backends.cuda.weights.matrix import Matrix
from specd.backends.native import array_names
from specd.models.config import MlpConfig, MoeConfig


class MoeBlock:
    def __init__(self, config: MoeConfig, shared_expert: MlpConfig | None, loader: WeightLoader) -> None:
        self.config = config
        self._shared_expert = shared_expert
        width = config.router.input_size
        mlps = [config.experts, *filter(None, [shared_expert])]
        norm_configs = dict.fromkeys([config.router_norm, *(mlp.input_norm for mlp in mlps)])  # usually all are equal
        self._input_norms = {norm: loader.load_norm(norm, width) for norm in norm_configs}
        self.router = loader.load_matrix(array_names.ROUTER, config.router)
        self._expert_matrices = _load_matrices(array_names.EXPERTS_PREFIX, config.experts, loader)
        self.shared_matrices = _load_matrices("", shared_expert, loader) if shared_expert else None
        self.vectors = MixtureVectors(
            expert_scales=loader.load_vector(config.expert_scales) if config.expert_scales else None,
            routed_norm=loader.load_norm(config.experts.output_norm, width),
            shared_norm=loader.load_norm(shared_expert.output_norm if shared_expert else None, width),
        )

    def run(self, stream: ResidualStream) -> Tensor:
        config, rows = self.config, stream.rows
        inputs = {norm_config: stream.normalize_values(norm) for norm_config, norm in self._input_norms.items()}
        routing = route_rows(config, rows, run_linear(self.router, rows, inputs[config.router_norm]))
        shared_outputs = None
        if self._shared_expert and self.shared_matrices:
            gate_up_proj, down_proj = self.shared_matrices
            activations = run_linear(gate_up_proj, rows, inputs[self._shared_expert.input_norm])
            shared_outputs = run_linear(down_proj, rows, activations)
        gate_up_proj, down_proj = self._expert_matrices
        expert_inputs = inputs[config.experts.input_norm]
        activations = run_expert_linear(gate_up_proj, routing.groups, expert_inputs, routing.sorted_rows)
        expert_outputs = run_expert_linear(down_proj, routing.groups, activations)
        return sum_experts(config, self.vectors, rows, routing, expert_outputs, shared_outputs)


def _load_matrices(prefix: str, config: MlpConfig, loader: WeightLoader) -> tuple[Matrix, Matrix]:
    gate_up_proj = loader.load_matrix(prefix + array_names.GATE_UP, config.gate_up_proj, config.activation)
    return gate_up_proj, loader.load_matrix(prefix + array_names.DOWN, config.down_proj)
