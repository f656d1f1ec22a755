"""The command group, and the translation of a subcommand's error into one line and an exit status."""

from collections import UserDict
from pkgutil import resolve_name
from typing import Any

import click

from specd.cli.output import print_stderr
from specd.errors import Error, SettingError
from specd.utils.formatting import get_first_line

EXIT_FAILURE = 1
EXIT_USAGE_ERROR = 2
COMMAND_ENTRY_POINTS = {
    "batch": "specd.cli.commands.batch:batch",
    "bench": "specd.cli.commands.bench:bench",
    "cache": "specd.cli.commands.cache:cache",
    "chat": "specd.cli.commands.chat:chat",
    "check": "specd.cli.commands.check:check",
    "compile": "specd.cli.commands.compile:compile_",
    "generate": "specd.cli.commands.generate:generate",
    "replicas": "specd.cli.commands.replicas:replicas",
    "serve": "specd.cli.commands.serve:serve",
    "service": "specd.cli.commands.service:service",
    "status": "specd.cli.commands.status:status",
}
EXAMPLES = """\b
Examples:
  specd generate "Why is the sky blue?"
  specd serve --http 127.0.0.1:8000

\b
For shell completion, add this line to ~/.bashrc, or to ~/.zshrc with zsh_source:
  eval "$(_SPECD_COMPLETE=bash_source specd)"
"""


class LazyCommands(UserDict[str, Any]):
    """Resolves an entry point on access, so that only the subcommand that runs is imported."""

    def __getitem__(self, name: str) -> Any:
        return resolve_name(super().__getitem__(name))


@click.group(
    epilog=EXAMPLES,
    commands=LazyCommands(COMMAND_ENTRY_POINTS),
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)
@click.version_option(package_name="specd-server", message="specd %(version)s")
def specd() -> None:
    """specd is a speculative decoding server for AWS Neuron, GPUs and CPUs.

    A draft model, a draft head or n-gram lookup proposes tokens, and the target verifies them in one forward pass.
    Decoding is faster, and the output is the target model's own.
    """


def run_cli() -> int:
    """Run the subcommand in `sys.argv`, and return its exit status."""
    try:
        return specd.main(standalone_mode=False) or 0
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        return EXIT_USAGE_ERROR
    except click.ClickException as error:
        print_stderr(f"specd: {error.format_message()}")
        return EXIT_USAGE_ERROR
    except Error as error:
        print_stderr(f"specd: {error}")
        return EXIT_USAGE_ERROR if isinstance(error, SettingError) else EXIT_FAILURE
    except OSError as error:
        print_stderr(f"specd: {get_first_line(error)}.")
        return EXIT_FAILURE
