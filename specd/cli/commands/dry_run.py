"""The output of `--dry-run`: what a start would do. No weights are downloaded or loaded."""

import shlex

from specd.backends.protocol import GraphConfig, ModelSpec
from specd.backends.registry import BACKENDS
from specd.cli.output import print_lines, print_stderr
from specd.config.settings import MTP
from specd.daemon.planning.environment import generate_scratch_path, get_worker_variables
from specd.daemon.planning.placement import Placement
from specd.daemon.planning.plan import Plan
from specd.daemon.supervision.compile_job import compile_model, create_compile_request
from specd.utils.formatting import format_bytes


def print_plan(plan: Plan, include_environments: bool) -> None:
    """Validate the models of `plan`, and print its workers, its limits and its warnings."""
    plan = plan.validate_models()
    lines = []
    for role, spec, placement in plan.workers:
        lines += _describe_worker(plan, role, spec, placement)
        if include_environments:
            variables = get_worker_variables(placement, generate_scratch_path(role))
            lines += [f"  {name}={shlex.quote(value)}" for name, value in variables.items()]
    if plan.draft_reason:
        lines.append(f"  {plan.draft_reason}")
    capacity = plan.capacity
    lines.append(
        f"limits: context {capacity.max_context:,}, KV cache {capacity.kv_cache_tokens:,}, "
        f"sequences {capacity.max_sequences}"
    )
    print_lines(*lines)
    for warning in plan.warnings:
        if warning != plan.draft_reason:
            print_stderr(warning)


def _describe_worker(plan: Plan, role: str, spec: ModelSpec | None, placement: Placement) -> list[str]:
    if spec is None:
        return [f"{role}: n-gram lookup on {placement}"]
    lines = [f"{role}: {spec.name} on {placement}, backend {spec.backend}, {spec.describe_formats()}"]
    if spec.head_target:
        subject = "The target's MTP layers" if plan.settings.draft == MTP else "A draft head"
        lines.append(f"  {subject}, with the tapped layers {', '.join(map(str, plan.target.tapped_layers))}.")
    if spec.graph_config:
        lines.append(f"  {_describe_graphs(spec.graph_config)}")
    lines.append(f"  {_describe_pending_work(plan, role, spec, placement)}")
    return lines


def _describe_graphs(graph_config: GraphConfig) -> str:
    parts = [
        f"Tensor-parallel degree {graph_config.tensor_parallel_size}",
        f"context buckets {','.join(map(str, graph_config.context_buckets))}",
        f"token buckets {','.join(map(str, graph_config.token_buckets))}",
        f"{graph_config.max_draft_tokens} draft tokens per step",
    ]
    if graph_config.greedy_only:
        parts.append("greedy only")
    return ", ".join(parts) + "."


def _describe_pending_work(plan: Plan, role: str, spec: ModelSpec, placement: Placement) -> str:
    """Return a sentence that states whether a start would download or compile the model of `spec`."""
    download_bytes_by_path = {str(source.checkpoint.path): source.download_bytes for source in plan.downloads}
    is_mtp = role == "draft" and plan.settings.draft == MTP
    if spec.path in download_bytes_by_path and not is_mtp:
        download_size = format_bytes(download_bytes_by_path[spec.path])
        backend_info = BACKENDS[spec.backend]
        if not (backend_info.build_artifacts or backend_info.has_cached_kernels):
            return f"A start would download {download_size}."
        return f"A start would download {download_size}, and compile."
    if spec.head_target and spec.head_target.path in download_bytes_by_path:
        return "A start would compile, once the target is downloaded."
    request = create_compile_request(plan, role, spec, output_directory=None, dry_run=True)
    compile_reason = compile_model(role, request, placement)
    return f"A start would compile, since {compile_reason}." if compile_reason else "A start would not compile."
