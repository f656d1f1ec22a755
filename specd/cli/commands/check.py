"""`specd check`: verifies a deployment's output against a reference."""

from collections.abc import Iterable
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from specd.backends.registry import get_install_hint
from specd.check.comparison import ComparisonSection, CompletionComparison
from specd.check.golden import GoldenFile, read_golden_file
from specd.check.report import format_loss, format_matrix_results, format_section, format_summary
from specd.check.results import QuantizationResult
from specd.cli.connection import connect_to_daemon
from specd.cli.inputs import read_input_file
from specd.cli.log_handler import install_log_handler
from specd.cli.options import FILE_PATH, SETTINGS_HELP, add_settings_options, load_daemon_settings
from specd.cli.output import print_lines, print_stderr, validate_output_paths
from specd.config.fields import validate_value
from specd.config.settings import ModelSettings, SocketSettings
from specd.config.validators import MAX_INT32
from specd.errors import SettingError
from specd.systemd.account import switch_to_service_account

if TYPE_CHECKING:
    from specd.check.deployment import DeploymentCheck

DEFAULT_MAX_TOKENS = 32
EXIT_DIVERGED = 3
EXAMPLES = f"""\b
Examples:
  specd check
  specd check --weights int4 --text book.txt
  specd check --save golden.json        # on a machine where transformers can load the model
  specd check --golden golden.json      # after an upgrade, or on another machine

The exit status is 0 if the check passes, and {EXIT_DIVERGED} on a divergence. {SETTINGS_HELP}
"""
GOLDEN_FILE_TYPE = click.Path(dir_okay=False, path_type=Path)


@add_settings_options(ModelSettings, SocketSettings)
@click.command(epilog=EXAMPLES)
@click.argument("prompt_texts", metavar="[PROMPT]...", nargs=-1)
@click.option(
    "--golden", "golden_path", type=GOLDEN_FILE_TYPE, help="Compare with outputs saved earlier, not with transformers."
)
@click.option("--no-reference", is_flag=True, help="Only compare speculative with plain decoding.")
@click.option(
    "--save",
    "save_path",
    type=GOLDEN_FILE_TYPE,
    help="Save the reference's outputs as a golden file; with --no-reference, the deployment's.",
)
@click.option(
    "--text",
    "text_path",
    type=FILE_PATH,
    metavar="FILE",
    help="Measure the quantization loss on this text, not on the reference's outputs.",
)
@click.option("--service", is_flag=True, help="Use the system service's account and its copy of the model.")
@click.option("--max-tokens", type=int, metavar="N", help=f"Output tokens per prompt. Default: {DEFAULT_MAX_TOKENS}.")
@click.option(
    "--tolerance",
    type=float,
    metavar="X",
    help="The logit error that rounding may cause. Default: by --weights and --kv-cache-dtype.",
)
def check(
    prompt_texts: tuple[str, ...],
    golden_path: Path | None,
    no_reference: bool,
    text_path: str | None,
    service: bool,
    save_path: Path | None,
    max_tokens: int | None,
    tolerance: float | None,
    **values: Any,
) -> int:
    """Verify the deployment's output against a reference.

    It compares plain decoding with transformers on the CPU, and speculative with plain decoding.
    It checks the running daemon if it has the settings given, and otherwise starts one.
    """
    settings = load_daemon_settings(values, ModelSettings, SocketSettings)
    if golden_path and (prompt_texts or no_reference or save_path or max_tokens is not None):
        raise SettingError(
            "--golden provides the prompts and outputs: omit PROMPT, --max-tokens, --save and --no-reference."
        )
    if max_tokens is None:
        max_tokens = DEFAULT_MAX_TOKENS
    validate_value("--max-tokens", max_tokens, int, (1, MAX_INT32))
    validate_value("--tolerance", tolerance or 0, float, (0, 100))
    golden = read_golden_file(golden_path) if golden_path else None
    save_path = save_path.absolute() if save_path else None
    loss_text = None if text_path is None else read_input_file(text_path, "text", raw=True)
    if service:
        switch_to_service_account()
    validate_output_paths(save_path)
    uses_transformers = not (golden_path or no_reference)
    if uses_transformers and not (find_spec("torch") and find_spec("transformers")):
        raise SettingError(
            f"The reference needs transformers. {get_install_hint('torch')} Or use --golden or --no-reference."
        )
    from specd.check.deployment import DeploymentCheck  # the daemon is slow to import

    install_log_handler()
    with connect_to_daemon(settings, speculation=True) as client:
        deployment = DeploymentCheck(client, tolerance)
        if text_path is not None and not deployment.is_quantized:
            raise SettingError(
                "--text measures the loss of quantized weights or a quantized KV cache on the cpu backend, but the "
                "deployment has {weights} weights on {backend}.".format_map(deployment.settings)
            )
        if no_reference and not (deployment.has_draft or save_path or text_path):
            raise SettingError("There is nothing to compare: the deployment has no draft, and --no-reference is given.")
        heading = "Checking {target} on {backend}, with {formats} and draft {draft}"
        print_lines(heading.format(formats=deployment.describe_formats(), **deployment.settings))
        if golden is None:
            golden = _generate_golden(deployment, prompt_texts, max_tokens, uses_transformers)
        elif golden.model != deployment.settings["target"]:
            print_stderr(f"{golden_path} was saved for {golden.model}.")
        comparisons = _print_sections(deployment.compare_decoding(golden, is_reference=not no_reference))

    failed_matrix_count = 0
    if (deployment.has_low_precision_weights or deployment.has_stored_blocks) and (save_path or not no_reference):
        is_requantized = deployment.has_low_precision_weights  # otherwise the original weights were just compared
        quantization_result = deployment.local_model.verify_quantization(golden if is_requantized else None)
        print_lines("", *format_matrix_results(quantization_result))
        failed_matrix_count = len(quantization_result.failed_matrices)
        if is_requantized and no_reference:
            golden = replace(golden, original_completions=quantization_result.original_completions)
        elif is_requantized:
            comparisons += _compare_original_weights(quantization_result, golden, golden_path, deployment)
    failed = bool(failed_matrix_count) or any(comparison.failed for comparison in comparisons)

    if deployment.has_draft and not deployment.has_accepted_draft_tokens:
        print_stderr("No draft token was accepted, so speculation is barely tested. Try a larger --max-tokens.")
    if save_path and not (failed and no_reference):
        save_path.write_text(golden.to_json(), encoding="utf-8")
        print_stderr(f"Saved the outputs of {golden.origin} to {save_path}.")
    if comparisons or failed_matrix_count:
        print_lines("", format_summary(comparisons, failed_matrix_count))
    if loss_text is not None or (deployment.has_low_precision_weights and uses_transformers):
        print_stderr("Measuring the loss against the original weights.")
        print_lines("", format_loss(deployment.local_model.measure_loss(golden, loss_text)))
    return EXIT_DIVERGED if failed else 0


def _generate_golden(
    deployment: "DeploymentCheck", prompt_texts: tuple[str, ...], max_tokens: int, uses_transformers: bool
) -> GoldenFile:
    """Return the expected completions: those of transformers, or else those of the deployment's plain decoding."""
    prompts = deployment.local_model.create_prompts(prompt_texts, max_tokens)
    if not uses_transformers:
        return deployment.record_completions(prompts, max_tokens)
    print_stderr("Running the reference with transformers on the CPU. For a large model that takes minutes.")
    return deployment.local_model.run_reference(prompts, max_tokens)


def _compare_original_weights(
    result: QuantizationResult, golden: GoldenFile, golden_path: Path | None, deployment: "DeploymentCheck"
) -> list[CompletionComparison]:
    """Print and return the comparison of the original weights with `golden`, if that has a reference for them."""
    section = result.compare_original_weights(golden, deployment.has_experts, deployment.has_stored_blocks)
    if section:
        return _print_sections([section])
    print_stderr(f"{golden_path} has no original_answers, so a misread model could pass. Save the file again.")
    return []


def _print_sections(sections: Iterable[ComparisonSection]) -> list[CompletionComparison]:
    """Print each section as it arrives, and return all their comparisons."""
    comparisons = []
    for section in sections:
        print_lines("", *format_section(section))
        comparisons += section.comparisons
    return comparisons
