"""Run the GPU tests, and measure the cuda backend against its targets. Run nothing else meanwhile.

The models have random weights, and the shapes of Llama 3.1 8B and Llama 3.2 1B. They need 19 GB of disk, and a GPU with
40 GB. The targets are for an H100 or H200. Model options override this script's settings. The exit status is 1
if a row is missed or a stage fails.
"""

import os
import shlex
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import click

from scripts.gpu_benchmark.stages import StageError, start_stage
from scripts.gpu_benchmark.table import MISSED, REACHED, ROWS, Row
from scripts.gpu_benchmark.workload import FULL_WORKLOAD, TINY_WORKLOAD, Benchmark, Measurement
from specd.cli.options import add_settings_options, load_daemon_settings
from specd.config.settings import ModelSettings
from specd.daemon.planning.devices import DeviceProbe
from specd.daemon.planning.policy_registry import create_policies

DEFAULT_SETTINGS = {"backend": "cuda", "max_context": 4096, "kv_cache_tokens": 32_768, "threads": 4}
TINY_SETTINGS = {"max_context": 256, "kv_cache_tokens": 1024, "threads": 1}
TEST_TIME_FRACTION = 0.5  # of the time limit
# In order: each stage that times the GPU, and the measurements that need it. The daemon's has all the others.
STAGES = {
    "baselines:measure_device": {"bandwidth", "cublas"},
    "passes:measure_passes": {"pass_ratio", "prefill"},
    "passes:measure_draft_passes": {"draft_pass"},
    "serving:measure_daemon": {"plain", "differences"},
    "baselines:measure_transformers": {"transformers"},
}
EXACT_ROWS = ("tests", "identical")  # they do not depend on the speed


class Report:
    """Prints each measurement as it arrives, and each row once its measurements have."""

    def __init__(self, rows: list[Row]) -> None:
        self._pending_rows = rows
        self._start_time = time.monotonic()
        self.measurements: dict[str, Measurement] = {}
        self.errors: list[str] = []

    def collect(self, measurements: Iterator[Measurement]) -> None:
        try:
            for measurement in measurements:
                self._add_measurement(measurement)
        except StageError as error:
            self.errors.append(str(error))
            click.echo(error)

    def _add_measurement(self, measurement: Measurement) -> None:
        self.measurements[measurement.name] = measurement
        click.echo(f"  [{time.monotonic() - self._start_time:3.0f} s] {measurement.name}: {measurement.details}")
        known_rows = [row for row in self._pending_rows if row.get_value(self.measurements) is not None]
        self._pending_rows = [row for row in self._pending_rows if row not in known_rows]
        for row in known_rows:
            click.echo(row.format_line(self.measurements))


def run_stages(benchmark: Benchmark, report: Report, time_limit_seconds: float) -> None:
    deadline = time.monotonic() + time_limit_seconds
    names = benchmark.measurement_names
    with ExitStack() as stack:  # the tests run while the models are written
        untimed_stages = []
        if names != {"tests"}:
            untimed_stages.append(stack.enter_context(start_stage("model_pair:write_pair", benchmark, deadline)))
        if "tests" in names:
            test_deadline = (
                deadline if names == {"tests"} else time.monotonic() + TEST_TIME_FRACTION * time_limit_seconds
            )
            untimed_stages.append(stack.enter_context(start_stage("stages:run_tests", benchmark, test_deadline)))
        for measurements in untimed_stages:
            report.collect(measurements)
    for entry_point, stage_names in STAGES.items():
        if names & stage_names:
            with start_stage(entry_point, benchmark, deadline) as measurements:
                report.collect(measurements)


def parse_rows(context: click.Context, parameter: click.Parameter, value: str) -> list[str]:
    return [click.Choice(list(ROWS)).convert(name, parameter, context) for name in value.split(",")]


@add_settings_options(ModelSettings)
@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--rows", "row_names", default=",".join(ROWS), callback=parse_rows, help="The rows to measure.")
@click.option(
    "--pair-directory",
    type=click.Path(file_okay=False, resolve_path=True, path_type=Path),
    help="Keep the models here, and reuse those of an earlier run.",
)
@click.option("--acceptance-rate", type=click.FloatRange(0.01, 0.99), default=0.8, help="Of the draft's top token.")
@click.option(
    "--tiny", is_flag=True, help="Use tiny models, and ignore the speeds. Without a GPU, they are interpreted."
)
@click.option("--time-limit", "time_limit_seconds", default=570, help="The seconds after which all stages are ended.")
@click.option("--pytest-arguments", default="", help="Further arguments for pytest, such as a test file.")
def main(
    row_names: list[str],
    pair_directory: Path | None,
    acceptance_rate: float,
    tiny: bool,
    time_limit_seconds: int,
    pytest_arguments: str,
    **values: Any,
) -> None:
    if not create_policies(DeviceProbe())["cuda"].has_devices():
        if not tiny:
            sys.exit("nvidia-smi lists no GPU. Use --tiny to run this script in Triton's interpreter.")
        os.environ["TRITON_INTERPRET"] = "1"
    workload = TINY_WORKLOAD if tiny else FULL_WORKLOAD
    rows = [ROWS[name] for name in row_names]
    report = Report(rows)
    with tempfile.TemporaryDirectory(prefix="specd-pair-") as temporary_directory:
        pair_directory = pair_directory or Path(temporary_directory)
        settings = DEFAULT_SETTINGS | (TINY_SETTINGS if tiny else {}) | {"max_sequences": workload.client_count}
        settings |= {role: str(pair_directory / role) for role in ("target", "draft")}
        settings |= load_daemon_settings(values, ModelSettings)
        names = frozenset(name for row in rows for name in row.measurement_names + row.detail_names)
        benchmark = Benchmark(workload, pair_directory, acceptance_rate, settings, names, shlex.split(pytest_arguments))
        run_stages(benchmark, report, time_limit_seconds)

    click.echo("\n".join(["", *(row.format_line(report.measurements) for row in rows), *report.errors]))
    has_failed = bool(report.errors)
    for name in row_names:
        outcome = ROWS[name].get_outcome(report.measurements)
        has_failed |= outcome != REACHED and not (tiny and outcome == MISSED and name not in EXACT_ROWS)
    sys.exit(has_failed)


if __name__ == "__main__":
    main(prog_name="scripts/gpu")
