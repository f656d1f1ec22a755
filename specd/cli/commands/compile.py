"""`specd compile`: builds a model's artifacts ahead of time."""

from pathlib import Path
from typing import Any

import click

from specd.cli.log_handler import install_log_handler
from specd.cli.options import SETTINGS_HELP, add_settings_options, load_daemon_settings
from specd.config.settings import ModelSettings
from specd.errors import SettingError
from specd.systemd.account import SERVICE_CONFIG_PATH, switch_to_service_account

EXAMPLES = f"""\b
Examples:
  specd compile --weights int8
  specd compile --target HuggingFaceTB/SmolLM2-360M-Instruct --output built && specd serve --target built
  sudo specd compile --service --dry-run

{SETTINGS_HELP}
"""


@add_settings_options(ModelSettings)
@click.command("compile", epilog=EXAMPLES)
@click.option(
    "--output",
    "output_directory",
    type=click.Path(file_okay=False, path_type=Path),
    metavar="DIR",
    help="Write to a directory that --target and --draft accept, instead of the cache.",
)
@click.option("--service", is_flag=True, help="Use the system service's config file, account and cache.")
@click.option("--dry-run", is_flag=True, help="Print whether a start would compile, and why. Compile nothing.")
def compile_(output_directory: Path | None, service: bool, dry_run: bool, **values: Any) -> None:
    """Download and compile the models ahead of time.

    This builds the Neuron graphs, the GPU kernels, or the packed or quantized CPU weights, and the kernels of n-gram
    lookup, that a start would otherwise build. For GPU kernels it loads each model once, so the GPU must have the
    memory for it.
    """
    if dry_run and output_directory:
        raise SettingError(
            "--output cannot be used with --dry-run. To check a compiled directory, pass it as --target."
        )
    if service:
        switch_to_service_account()
        values["config"] = values["config"] or SERVICE_CONFIG_PATH
    settings = load_daemon_settings(values, ModelSettings)
    from specd.cli.commands.compile_models import compile_models  # the daemon is slow to import
    from specd.cli.commands.dry_run import print_plan
    from specd.daemon.planning.plan import create_plan

    install_log_handler()
    model_settings = ModelSettings.parse(settings)
    plan = create_plan(
        model_settings, dry_run=dry_run, ignore_free_memory=True, allow_rebuild=output_directory is not None
    )
    if dry_run:
        print_plan(plan, include_environments=False)
    else:
        compile_models(plan, output_directory)
