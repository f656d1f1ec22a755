"""`specd replicas`: several daemons behind one address, on Ray Serve."""

import os
import secrets
from importlib.util import find_spec
from typing import Any

import click

from specd.cli.options import SETTINGS_HELP, add_settings_options, load_daemon_settings
from specd.config.settings import ModelSettings, ServeSettings
from specd.errors import SettingError

# A cluster that this command starts sends no usage statistics, requires its token, and admits no other machine.
LOCAL_CLUSTER_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": secrets.token_hex(32),
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}
EXAMPLES = f"""\b
Examples:
  specd replicas 2 --http 127.0.0.1:8000 --target HuggingFaceTB/SmolLM2-360M-Instruct
  specd replicas 6 --ray-address auto --neuron-cores 2 --http 0.0.0.0:8000 --api-key-file keys

{SETTINGS_HELP}
"""


@add_settings_options(ModelSettings, ServeSettings)
@click.command(epilog=EXAMPLES)
@click.argument("count", type=click.IntRange(1, 10_000))
@click.option(
    "--ray-address",
    metavar="ADDRESS",
    help="Address of a running Ray cluster, or auto. Default: start a local cluster.",
)
@click.option("--cpus", type=click.IntRange(1), help="CPUs per replica. Default: the cluster's, divided equally.")
@click.option("--gpus", type=click.IntRange(0, 2), default=0, help="GPUs per replica.")
@click.option("--neuron-cores", type=click.IntRange(0), default=0, help="NeuronCores per replica.")
def replicas(
    count: int, ray_address: str | None, cpus: int | None, gpus: int, neuron_cores: int, **values: Any
) -> None:
    """Serve the HTTP API from COUNT replicas on Ray Serve."""
    settings = load_daemon_settings(values, ModelSettings, ServeSettings)
    if "http" not in settings:
        raise SettingError("Replicas serve only HTTP. Specify an address, such as --http 127.0.0.1:8000.")
    if not find_spec("ray"):
        raise SettingError("Ray is not installed. In specd's checkout, run: pip install '.[ray]'")
    if not ray_address:
        for name, value in LOCAL_CLUSTER_ENVIRONMENT.items():
            os.environ.setdefault(name, value)
    from specd.cli.commands.ray_cluster import serve_replicas  # Ray reads its environment variables on import

    serve_replicas(settings, count, ray_address, {"CPU": cpus, "GPU": gpus, "neuron_cores": neuron_cores})
