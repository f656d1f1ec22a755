"""`specd serve`: runs the daemon in the foreground."""

from functools import partial
from typing import Any

import click

from specd.cli.options import SETTINGS_HELP, add_settings_options, load_daemon_settings
from specd.config.settings import ModelSettings, ServeSettings

EXAMPLES = f"""\b
Examples:
  specd serve
  specd serve --target HuggingFaceTB/SmolLM2-360M-Instruct --http 127.0.0.1:8000
  specd serve --target HuggingFaceTB/SmolLM3-3B --dry-run

{SETTINGS_HELP}
"""


@add_settings_options(ModelSettings, ServeSettings)
@click.command(epilog=EXAMPLES)
@click.option("--dry-run", is_flag=True, help="Print each worker's cores and environment, and start nothing.")
def serve(dry_run: bool, **values: Any) -> int:
    """Serve on a Unix socket and an OpenAI-compatible HTTP API.

    The models stay loaded, and requests share them through continuous batching and prefix caching.
    SIGHUP reloads the config file, the API keys and the model. SIGTERM lets running requests finish.
    """
    load_settings = partial(load_daemon_settings, values, ModelSettings, ServeSettings)
    settings = load_settings()
    from specd.systemd.protocols import use_token_credential  # asyncio and the daemon are slow to import

    use_token_credential()
    if dry_run:
        from specd.cli.commands.dry_run import print_plan
        from specd.daemon.planning.plan import create_plan

        plan = create_plan(ModelSettings.parse(settings), dry_run=True)
        print_plan(plan, include_environments=True)
        return 0
    from specd.cli.commands.serve_loop import serve_until_stopped

    return serve_until_stopped(settings, load_settings)
