"""`specd service`: prints or installs the systemd units for this installation."""

from pathlib import Path
from typing import Any

import click

from specd.cli.options import add_settings_options, load_daemon_settings
from specd.cli.output import escape_unprintable, print_stderr, write_stdout
from specd.config.settings import ModelSettings, ServeSettings
from specd.systemd.reload import reload_and_wait

EXAMPLES = """\b
Examples:
  sudo specd service --install --target HuggingFaceTB/SmolLM2-360M-Instruct
  specd service --user --install

Model and daemon options, from flags, SPECD_* variables or --config, are written to the service's new config file.
"""


@add_settings_options(ModelSettings, ServeSettings)
@click.command(epilog=EXAMPLES)
@click.option("--user", is_flag=True, help="Generate user units instead of system units.")
@click.option(
    "--install",
    is_flag=True,
    help="Write the units, a config file and the Hugging Face token, and create the service account.",
)
@click.option(
    "--root",
    type=click.Path(file_okay=False, path_type=Path),
    default="/",
    metavar="DIR",
    help="Install below this root directory.",
)
@click.option("--reload-pid", type=click.IntRange(min=1), hidden=True)  # the units' ExecReload command
def service(user: bool, install: bool, root: Path, reload_pid: int | None, **values: Any) -> None:
    """Print or install the systemd socket and service units."""
    if reload_pid:
        reload_and_wait(reload_pid)
        return
    from huggingface_hub import get_token  # slow to import

    from specd.systemd.install import Installation

    settings = load_daemon_settings(values, ModelSettings, ServeSettings)
    installation = Installation(user, root.absolute(), settings)
    if install:
        for message in installation.install(get_token()):
            print_stderr(message)
        return
    sections = [f"# {escape_unprintable(str(path))}\n{text}" for path, text in installation.render_units().items()]
    write_stdout("\n".join(sections))
    if not installation.has_config:
        config_path = installation.layout.config_path
        print_stderr(f"The service reads its settings from {config_path}. --install writes that file too.")
