"""`specd cache`: lists or clears the artifact cache."""

from collections.abc import Mapping

import click

from specd.cli.options import FILE_PATH
from specd.cli.output import print_lines, print_stderr
from specd.config.settings import get_canonical_model_name
from specd.errors import ModelError
from specd.systemd.account import switch_to_service_account
from specd.utils.formatting import format_bytes
from specd.utils.system import get_cache_directory

EXAMPLES = """\b
Examples:
  specd cache list
  specd cache clear HuggingFaceTB/SmolLM2-360M-Instruct
  sudo specd cache clear --service

Downloaded models are shared with other programs, and are not removed. Manage them with Hugging Face's hf cache.
"""
SERVICE_OPTION = click.option("--service", is_flag=True, help="Use the system service's cache.")


@click.group(epilog=EXAMPLES, invoke_without_command=True)
@click.pass_context
def cache(context: click.Context) -> None:
    """List or clear cached weights, Neuron graphs and kernels."""
    if not context.invoked_subcommand:
        context.invoke(list_cache)


@cache.command("list", epilog=EXAMPLES)
@SERVICE_OPTION
def list_cache(service: bool) -> None:
    """Show each entry's size, model and settings."""
    if service:
        switch_to_service_account()
    from specd.backends.artifacts.cache import KERNELS_DIRECTORY, get_size_bytes, list_entries  # slow to import
    from specd.checkpoint.gguf.generated_files import GENERATED_DIRECTORY

    cache_directory = get_cache_directory()
    rows = [(get_size_bytes(cache_directory / KERNELS_DIRECTORY), "kernels")]
    if generated_bytes := get_size_bytes(cache_directory / GENERATED_DIRECTORY):
        rows.append((generated_bytes, "configs and tokenizers of GGUF files"))
    for entry in sorted(list_entries(), key=lambda entry: entry.model_name):
        build_settings = entry.read_settings()
        details = _format_build_settings(build_settings) if build_settings else "incomplete"
        rows.append((get_size_bytes(entry.directory), f"{entry.model_name} ({details})"))
    total_bytes = sum(size_bytes for size_bytes, _ in rows)
    rows.append((total_bytes, f"total in {cache_directory}"))
    print_lines(*(f"{format_bytes(size_bytes):>9}  {label}" for size_bytes, label in rows))


@cache.command("clear", epilog=EXAMPLES)
@click.argument("models", metavar="[MODEL]...", nargs=-1, type=FILE_PATH)
@SERVICE_OPTION
def clear_cache(models: tuple[str, ...], service: bool) -> None:
    """Remove the entries of each MODEL, or all entries.

    Running daemons are not affected, and the next start rebuilds what it needs.
    """
    # Resolve relative paths first, since the switch changes the working directory.
    model_names = [get_canonical_model_name(model) for model in models]
    if service:
        switch_to_service_account()
    from specd.backends.artifacts.cache import find_entries, get_size_bytes, list_entries, remove_shared_directories

    initial_bytes = get_size_bytes(get_cache_directory())
    entries = [entry for name in model_names for entry in find_entries(name)] if model_names else list_entries()
    locked_model_names = []
    for entry in entries:
        if not entry.remove():
            locked_model_names.append(entry.model_name)
    if not model_names and not locked_model_names:
        remove_shared_directories()
    removed_bytes = max(0, initial_bytes - get_size_bytes(get_cache_directory()))
    print_stderr(f"Removed {format_bytes(removed_bytes)}.")
    if locked_model_names:
        raise ModelError(
            f"{locked_model_names[0]} is being compiled or loaded, so it was kept. Retry when that has finished."
        )


def _format_build_settings(settings: Mapping[str, object]) -> str:
    """Return the scalar `settings` as one line. The bucket lists are omitted."""
    return ", ".join(f"{name} {value}" for name, value in settings.items() if not isinstance(value, list))
