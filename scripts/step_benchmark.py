"""Measure the Python and IPC of a step: the real daemon and workers, on a backend that only simulates a device.

It prints a row for each of SCENARIOS, by default all. `host` is the median time of a step in which the device is idle,
and needs an idle machine. `speed-up` is against a plain step without that time. The last three columns are CPU time for
each step, which includes busy-waiting on a machine with four cores or more. With --instant, nothing overlaps
a pass, so `host` also includes the work that is otherwise off the critical path.
"""

import os
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from statistics import mean, median
from typing import Any

import click
import psutil

sys.path.insert(0, str(Path(__file__).parents[1]))

from specd.client.blocking import Client
from specd.config.settings import ModelSettings
from specd.daemon.planning.plan import create_plan
from specd.embedded import run_embedded_daemon
from specd.ipc.messages import StepOutput
from tests.standins.simulated_device import SIMULATED_DEVICE_PATHS, SimulatedModel
from tests.support.forced_drafting import create_forced_drafting_env

PROMPT_LENGTH = 256
WARM_UP_FRACTION = 0.25  # of the steps, in which the cost model converges
TARGET_SECONDS_PER_TOKEN = 12e-6
DRAFT_SECONDS_PER_TOKEN = 3e-6
TREE_SETTINGS = {"max_draft_tokens": 31}  # with the root, 32 tokens
ROW_FORMAT = "{:<15}{:>9}{:>9}{:>13}{:>9}{:>9}{:>16}{:>10}{:>9}{:>9}{:>9}"
COLUMNS = ("tree", "output", "draft passes", "step ms", "host ms", "for each pass", "speed-up")


@dataclass(frozen=True)
class Scenario:
    text: SimulatedModel
    draft: str  # "none", "lookup" or "model"
    max_tokens: int
    client_count: int = 1
    settings: dict[str, Any] = field(default_factory=dict)


CYCLE = SimulatedModel()  # no token repeats
REPEATED = SimulatedModel(token_count=PROMPT_LENGTH)
BRANCHING = SimulatedModel(token_count=512, is_branching=True)
SCENARIOS = {
    "plain": Scenario(CYCLE, "none", 400),
    "32-clients": Scenario(CYCLE, "none", 300, client_count=32),
    "lookup-useless": Scenario(CYCLE, "lookup", 800),
    "lookup-chain": Scenario(REPEATED, "lookup", 8000, settings=TREE_SETTINGS),
    "lookup-tree": Scenario(BRANCHING, "lookup", 2000, settings=TREE_SETTINGS),
    "model-chain": Scenario(CYCLE, "model", 2000),
    "model-tree": Scenario(replace(CYCLE, is_branching=True), "model", 2000, settings=TREE_SETTINGS),
}


@contextmanager
def start_daemon(
    scenario: Scenario, target: SimulatedModel, draft: SimulatedModel, steps: list[StepOutput]
) -> Iterator[Client]:
    with tempfile.TemporaryDirectory(prefix="specd-") as directory:
        values = scenario.settings | {
            "target": str(target.write_checkpoint(Path(directory, "target"))),
            "draft": scenario.draft,
            "backend": "cpu",
            "max_sequences": scenario.client_count,
        }
        if scenario.draft == "model":
            values |= {"draft": str(draft.write_checkpoint(Path(directory, "draft"))), "draft_backend": "cpu"}
        plan = create_plan(ModelSettings.parse(values))
        with run_embedded_daemon(plan, values, on_step=lambda step, *_: steps.append(step)) as (client, _):
            yield client


def read_cpu_seconds(pids: list[int | None]) -> list[float]:
    return [sum(psutil.Process(pid).cpu_times()[:2]) if pid else 0.0 for pid in pids]


def run_scenario(scenario: Scenario, target: SimulatedModel, draft: SimulatedModel) -> list[str]:
    """Return the cells of the scenario's row."""
    steps: list[StepOutput] = []
    prompts = [target.generate_tokens(index, PROMPT_LENGTH) for index in range(scenario.client_count)]
    with start_daemon(scenario, target, draft, steps) as client:
        workers = client.status()["workers"]
        pids = [workers["target"]["pid"], workers["draft"]["pid"], os.getpid()]
        start_cpu_seconds = read_cpu_seconds(pids)
        with ThreadPoolExecutor(len(prompts)) as executor:
            list(executor.map(partial(client.generate, max_tokens=scenario.max_tokens, temperature=0), prompts))
        cpu_seconds = [end - start for start, end in zip(start_cpu_seconds, read_cpu_seconds(pids), strict=True)]

    full_pairs = [pair for pair in pairwise(steps) if len(pair[1].outputs) == scenario.client_count]
    pairs = full_pairs[round(WARM_UP_FRACTION * len(full_pairs)) :]
    step_seconds = [step.end_time - previous.end_time for previous, step in pairs]
    measured_steps = [step for _, step in pairs]
    device_seconds = [
        target.compute_latency(step.target_pass.token_count)
        + sum(draft.compute_latency(timing.token_count) for timing in step.draft_passes)
        for step in measured_steps
    ]
    host_seconds = median(total - device for total, device in zip(step_seconds, device_seconds, strict=True))
    output_count = mean(sum(len(output.token_ids) for output in step.outputs) for step in measured_steps)
    pass_count = mean(len(step.draft_passes) for step in measured_steps)
    return [
        f"{mean(step.target_pass.token_count for step in measured_steps) / scenario.client_count:.1f}",
        f"{output_count:.2f}",
        f"{pass_count:.1f}",
        f"{1000 * mean(step_seconds):.2f}",
        f"{1000 * host_seconds:.3f}",
        f"{1000 * host_seconds / pass_count:.3f}" if pass_count else "",
        f"{output_count * target.pass_seconds / mean(step_seconds):.2f}" if target.pass_seconds else "",
        *(f"{1000 * seconds / len(steps):.2f}" for seconds in cpu_seconds),
    ]


@click.command(help=__doc__)
@click.argument("names", metavar="[SCENARIOS]...", nargs=-1, type=click.Choice(list(SCENARIOS)))
@click.option("--target-ms", default=5.5, show_default=True, help="The latency of the target's pass over one token.")
@click.option("--draft-ms", default=0.45, show_default=True, help="The same for the draft model.")
@click.option("--instant", is_flag=True, help="Return from each pass at once, and force drafting in every step.")
def main(names: tuple[str, ...], target_ms: float, draft_ms: float, instant: bool) -> None:
    if instant:
        os.environ.update(create_forced_drafting_env(*SIMULATED_DEVICE_PATHS))
    else:
        paths = [*map(str, SIMULATED_DEVICE_PATHS), os.environ.get("PYTHONPATH")]
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    print(ROW_FORMAT.format("scenario", *COLUMNS, "target", "draft", "daemon"))
    for name in names or SCENARIOS:
        scenario = SCENARIOS[name]
        target = scenario.text
        draft = replace(target, is_draft=True)
        if not instant:
            target = replace(target, pass_seconds=target_ms / 1000, seconds_per_token=TARGET_SECONDS_PER_TOKEN)
            draft = replace(draft, pass_seconds=draft_ms / 1000, seconds_per_token=DRAFT_SECONDS_PER_TOKEN)
        print(ROW_FORMAT.format(name, *run_scenario(scenario, target, draft)), flush=True)


if __name__ == "__main__":
    main()
