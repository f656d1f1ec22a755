"""Send mixed requests to a daemon while it is reloaded and drained, and its workers are killed and frozen.

Every output is compared with one that was generated first, without speculation and without faults. The script prints
a JSON report, and exits with status 1 if that lists a problem.
"""

import http.client
import itertools
import json
import random
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import click
import psutil

import specd

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TIMEOUT_SECONDS = 180  # a request that takes longer counts as hung
CONCURRENCY_LEVELS = (1, 3, 8, 16, 24)  # low levels get long drafts, and high ones fill the queue
DRAIN_REQUEST_COUNT = 24

# Relative frequencies.
CLIENT_BEHAVIOR_WEIGHTS = {"blocking": 40, "stream": 40, "cancel": 10, "disconnect": 8, "stall": 1}
WORKER_FAULT_WEIGHTS = {"kill": 5, "freeze": 3, "pause": 2}  # a pause is SIGSTOP followed by SIGCONT
# Other drafting settings replace the workers, and never change an output.
RELOAD_WEIGHTS = {"other model settings": 3, "the same config": 1, "an invalid config": 1}

MAX_DAEMON_GROWTH = {"megabytes": 10, "threads": 0, "descriptors": 3}  # from the first stage to the last
MAX_RELOAD_GROWTH_MEGABYTES = 50  # new tokenizers fragment the heap: over 30 reloads, it varied from 110 to 153 MB

TASKS = ("Describe", "Write a poem about", "List facts about", "Übersetze:", "Repeat three times:", "Write code for")
TOPICS = ("a fox 🦊", "the sea", "sorting", "Paris", "한국", "a clock", "rain", "go go go", "prime numbers")
DIGIT_SCHEMA = {"type": "integer", "minimum": 0, "maximum": 9}
SCHEMAS = (
    {
        "type": "object",
        "properties": {"name": {"type": "string", "maxLength": 20}, "stars": DIGIT_SCHEMA},
        "required": ["name"],
    },
    {"type": "array", "items": {"enum": ["red", "green", "très bien"]}, "minItems": 2, "maxItems": 6},
)


class OutputDelta(NamedTuple):
    token_ids: list[int]
    text: str
    finish_reason: str | None


@dataclass(frozen=True)
class ClientRequest:
    fields: dict[str, Any]  # valid for both interfaces
    interface: str
    behavior: str
    chunk_count: int  # the chunks that the client reads before it cancels or stalls


@dataclass(frozen=True)
class Fault:
    role: str  # a worker's role, or "daemon" for a reload
    kind: str
    request_index: int  # the fault follows the start of this request
    delay_seconds: float  # also the duration of a pause


Workload = Sequence[tuple[ClientRequest, specd.Result]]  # requests with their expected results
ResourceUsage = dict[str, dict[str, int]]  # by process, then by resource


def choose_weighted(rng: random.Random, weights: dict[str, int]) -> str:
    return rng.choices(list(weights), list(weights.values()))[0]


def create_request(rng: random.Random) -> ClientRequest:
    prompt = f"{rng.choice(TASKS)} {rng.choice(TOPICS)} ({rng.randrange(1000)})"
    messages = [{"role": "user", "content": prompt}]
    fields = {"messages": messages, "max_tokens": rng.randint(1, 40)}
    fields |= rng.choice([{"temperature": 0}, {"temperature": 0.9, "top_p": 0.95, "seed": rng.getrandbits(32)}])
    options = [{"json_schema": schema} for schema in SCHEMAS] + [{"presence_penalty": 0.7}, {"stop": [". ", "\n\n"]}]
    fields |= rng.choice([{}, {}, *options])
    behavior = choose_weighted(rng, CLIENT_BEHAVIOR_WEIGHTS)
    if behavior == "stall":  # with its log-probabilities, this output overflows the socket buffer
        fields = {"messages": messages, "temperature": 0, "max_tokens": 180, "ignore_eos": True}
    return ClientRequest(fields, rng.choice(["socket", "http"]), behavior, rng.randint(1, 4))


def create_faults(rng: random.Random, worker_fault_count: int, reload_count: int, request_count: int) -> list[Fault]:
    """Return faults in the order of injection.

    One in five directly follows the previous one, and so hits a worker that is loading or has just resumed.
    """
    roles_and_kinds = [
        (rng.choice(["target", "draft"]), choose_weighted(rng, WORKER_FAULT_WEIGHTS)) for _ in range(worker_fault_count)
    ]
    roles_and_kinds += [("daemon", choose_weighted(rng, RELOAD_WEIGHTS)) for _ in range(reload_count)]
    rng.shuffle(roles_and_kinds)
    request_indices = sorted(rng.randrange(request_count) for _ in roles_and_kinds)
    faults = []
    for (role, kind), request_index in zip(roles_and_kinds, request_indices, strict=True):
        if rng.random() < 0.2:
            faults.append(Fault(role, kind, request_index=0, delay_seconds=rng.uniform(0, 4)))
        else:
            faults.append(Fault(role, kind, request_index, delay_seconds=rng.uniform(0, 0.3)))
    return faults


def signal_worker(process: psutil.Process, fault: Fault) -> None:
    process.send_signal(signal.SIGKILL if fault.kind == "kill" else signal.SIGSTOP)


class DaemonUnderTest:
    def __init__(self, process: subprocess.Popen[bytes], socket_path: Path, config_path: Path) -> None:
        self._config_path = config_path
        self._lookup_match = 1
        self.process = process
        self.client = specd.Client(socket_path, timeout=TIMEOUT_SECONDS)
        self.address = urlsplit(self.wait_until_idle()["urls"]["http"]).netloc

    def wait_until_idle(self) -> dict[str, Any]:
        """Return the status once both workers are ready, and no request or reload is pending."""
        deadline = time.monotonic() + 10 * TIMEOUT_SECONDS  # the first start-up downloads and packs the model
        while self.process.poll() is None and time.monotonic() < deadline:
            with suppress(specd.ConnectError, specd.DeadlineError):
                status = self.client.status()
                states = {worker["state"] for worker in status["workers"].values()}
                is_idle = status["queue"]["running"] == status["queue"]["waiting"] == 0
                if states == {"ready"} and is_idle and not status["reloads"]["pending"]:
                    return status
            time.sleep(0.05)
        raise click.ClickException("The daemon has exited, or does not become idle.")

    def measure_resources(self) -> ResourceUsage:
        """Return each idle process's anonymous memory, threads and file descriptors."""
        worker_pids = {role: worker["pid"] for role, worker in self.wait_until_idle()["workers"].items()}
        time.sleep(0.2)  # lets the daemon close the last connections
        usage = {}
        for name, pid in {"daemon": self.process.pid, **worker_pids}.items():
            process = psutil.Process(pid)
            memory = process.memory_info()
            usage[name] = {
                "megabytes": (memory.rss - memory.shared) // 10**6,
                "threads": process.num_threads(),
                "descriptors": process.num_fds(),
            }
        return usage

    def count_accepted_requests(self) -> int:
        status = self.client.status()
        return status["totals"]["requests"] + status["queue"]["running"] + status["queue"]["waiting"]

    def run_request(self, request: ClientRequest, expected: specd.Result) -> str:
        """Send `request`, and return its outcome: "same", "cancelled", "changed", "hung" or "lost: CAUSE"."""
        send_request = self._send_socket_request if request.interface == "socket" else self._send_http_request
        token_ids: list[int] = []
        text = ""
        finish_reason = None
        try:
            with closing(send_request(request)) as deltas:
                for chunk_count, delta in enumerate(deltas, 1):
                    token_ids += delta.token_ids
                    text += delta.text
                    finish_reason = delta.finish_reason
                    if chunk_count == request.chunk_count and request.behavior == "cancel":
                        break
                    if chunk_count == request.chunk_count and request.behavior == "stall":
                        time.sleep(request.chunk_count)
        except TimeoutError:
            return "hung"
        except (specd.Error, OSError, http.client.HTTPException) as error:
            return f"lost: {error}"
        if finish_reason is None and request.behavior in ("cancel", "disconnect"):
            is_prefix = expected.token_ids[: len(token_ids)] == token_ids and expected.text.startswith(text)
            return "cancelled" if is_prefix else "changed"
        is_equal = (token_ids, text, finish_reason) == (expected.token_ids, expected.text, expected.finish_reason)
        return "same" if is_equal else "changed"

    def inject_fault(self, fault: Fault) -> str:
        """Return a description of the injected fault. After one in a loading worker, wait until a worker is ready."""
        if fault.role == "daemon":
            return self._reload_config(fault.kind)
        process, state = self._signal_running_worker(fault)
        while fault.kind == "kill" and process.is_running():  # until the daemon has reaped it
            time.sleep(0.01)
        if fault.kind == "pause":
            time.sleep(fault.delay_seconds)
            with suppress(psutil.NoSuchProcess):
                process.resume()
        while state == "loading" and self.client.status()["workers"][fault.role]["state"] != "ready":
            time.sleep(0.05)
        return f"{fault.kind} of a {state} {fault.role}"

    def wait_for_frozen_workers(self) -> None:
        """Return once the daemon has replaced every frozen worker."""
        while any(child.status() == psutil.STATUS_STOPPED for child in psutil.Process(self.process.pid).children()):
            self._send_probe_request()

    def _send_socket_request(self, request: ClientRequest) -> Iterator[OutputDelta]:
        if request.behavior == "blocking":
            result = self.client.generate(**request.fields)
            yield OutputDelta(result.token_ids, result.text, result.finish_reason)
            return
        with self.client.stream(**request.fields, logprobs=20 if request.behavior == "stall" else None) as stream:
            if request.behavior != "disconnect":
                yield from (OutputDelta(chunk.token_ids, chunk.text, chunk.finish_reason) for chunk in stream)

    def _send_http_request(self, request: ClientRequest) -> Iterator[OutputDelta]:
        body = request.fields | {"stream": request.behavior != "blocking", "return_token_ids": True}
        if request.behavior == "stall":
            body |= {"logprobs": True, "top_logprobs": 20}
        deadline = time.monotonic() + TIMEOUT_SECONDS
        with closing(http.client.HTTPConnection(self.address, timeout=TIMEOUT_SECONDS)) as connection:
            connection.request("POST", "/v1/chat/completions", json.dumps(body))
            if request.behavior == "disconnect":
                return
            for line in connection.getresponse():
                if time.monotonic() > deadline:
                    raise TimeoutError
                data = line.removeprefix(b"data: ")
                if not data.startswith(b"{"):
                    continue
                event = json.loads(data)
                if "error" in event:
                    raise specd.Error(event["error"]["message"])
                (choice,) = event["choices"]
                message = choice.get("message") or choice["delta"]
                yield OutputDelta(choice.get("token_ids", []), message.get("content", ""), choice["finish_reason"])

    def _signal_running_worker(self, fault: Fault) -> tuple[psutil.Process, str]:
        """Signal the worker as soon as it exists and is not frozen. Return its process and its state at that time."""
        while True:
            worker = self.client.status()["workers"][fault.role]
            with suppress(psutil.NoSuchProcess):
                process = psutil.Process(worker["pid"]) if worker["pid"] else None
                if process and process.status() != psutil.STATUS_STOPPED:
                    signal_worker(process, fault)
                    return process, worker["state"]
            self._send_probe_request()

    def _reload_config(self, kind: str) -> str:
        """Send SIGHUP without waiting for the reload, so that the next fault can hit it."""
        if kind == "other model settings":
            self._lookup_match = 2 if self._lookup_match == 1 else 1
        lookup_match = 0 if kind == "an invalid config" else self._lookup_match
        new_path = self._config_path.with_suffix(".new")
        new_path.write_text(f"lookup_match = {lookup_match}\n")
        new_path.replace(self._config_path)
        self.process.send_signal(signal.SIGHUP)
        return f"reload with {kind}"

    def _send_probe_request(self) -> None:
        """Give the workers work, since the watchdog detects a frozen worker only while a reply is pending."""
        self.client.generate("Say it again: " * 8, max_tokens=32)


@contextmanager
def start_daemon(target: str, draft: str, log_path: Path | None) -> Iterator[DaemonUnderTest]:
    with (
        tempfile.TemporaryDirectory(prefix="specd-", dir="/tmp") as directory,
        (log_path or Path(directory, "log")).open("a") as log_file,
    ):
        socket_path = Path(directory, "socket")
        config_path = Path(directory, "config.toml")
        config_path.touch()
        command = [Path(sys.executable).with_name("specd"), "serve", "--target", target, "--draft", draft]
        command += ["--socket", socket_path, "--http", "127.0.0.1:0", "--config", config_path]
        command += ["--max-context", "256", "--kv-cache-tokens", "1536", "--max-sequences", "16"]  # forces preemption
        command += ["--drain-seconds", str(TIMEOUT_SECONDS)]
        with subprocess.Popen(command, stderr=log_file) as process:
            try:
                yield DaemonUnderTest(process, socket_path, config_path)
            finally:
                process.terminate()


def run_stage(daemon: DaemonUnderTest, workload: Workload, faults: Sequence[Fault]) -> tuple[list[str], list[str]]:
    """Run `workload` at each concurrency level in turn. Return the request outcomes and the fault descriptions."""
    start_events = [threading.Event() for _ in workload]

    def run_request(index: int) -> str:
        start_events[index].set()
        return daemon.run_request(*workload[index])

    def inject_faults() -> list[str]:
        descriptions = []
        for fault in faults:
            start_events[fault.request_index].wait()
            time.sleep(fault.delay_seconds)
            descriptions.append(daemon.inject_fault(fault))
        return descriptions

    # Each level gets a number of requests that is proportional to its concurrency.
    cumulative_levels = [0, *itertools.accumulate(CONCURRENCY_LEVELS)]
    boundaries = [len(workload) * level // cumulative_levels[-1] for level in cumulative_levels]
    outcomes: list[str] = []
    with ThreadPoolExecutor(1) as fault_executor:
        descriptions_future = fault_executor.submit(inject_faults)
        for concurrency, (start, end) in zip(CONCURRENCY_LEVELS, itertools.pairwise(boundaries), strict=True):
            with ThreadPoolExecutor(concurrency) as executor:
                outcomes += executor.map(run_request, range(start, end))
    daemon.wait_for_frozen_workers()
    return outcomes, descriptions_future.result()


def run_drain(daemon: DaemonUnderTest, workload: Workload, fault: Fault) -> tuple[list[str], str]:
    """Send SIGTERM once `workload` is accepted, then inject `fault`. Return the outcomes and its description."""
    worker = psutil.Process(daemon.wait_until_idle()["workers"][fault.role]["pid"])
    expected_count = daemon.count_accepted_requests() + len(workload)
    description = f"drain with a {fault.kind} of the {fault.role}"
    with ThreadPoolExecutor(len(workload)) as executor:
        futures = []
        for request, expected in workload:
            if request.behavior == "disconnect":  # it might never be accepted
                request = replace(request, behavior="stream")
            futures.append(executor.submit(daemon.run_request, request, expected))
        while daemon.count_accepted_requests() < expected_count:
            time.sleep(0.01)
        daemon.process.terminate()
        time.sleep(fault.delay_seconds)
        try:
            signal_worker(worker, fault)
        except psutil.NoSuchProcess:
            description = "drain that ended before its fault"
    outcomes = [future.result() for future in futures]
    exit_status = daemon.process.wait(TIMEOUT_SECONDS)
    if exit_status:
        outcomes.append(f"exit status {exit_status} after a drain")
    return outcomes, description


def list_problems(
    outcome_counts: Counter[str], usage_by_stage: Sequence[ResourceUsage], has_reloads: bool
) -> list[str]:
    problems = [f"{count} {name}" for name, count in outcome_counts.items() if name not in ("same", "cancelled")]
    first_usage = usage_by_stage[0]["daemon"]
    last_usage = usage_by_stage[-1]["daemon"]
    growth_limits = dict(MAX_DAEMON_GROWTH)
    if has_reloads:
        growth_limits["megabytes"] = MAX_RELOAD_GROWTH_MEGABYTES
    for resource, max_growth in growth_limits.items():
        if last_usage[resource] > first_usage[resource] + max_growth:
            problems.append(f"the daemon's {resource} grew from {first_usage[resource]} to {last_usage[resource]}")
    return problems


@click.command(help=__doc__)
@click.option("--requests", "request_count", default=10_000, show_default=True)
@click.option("--faults", "fault_count", default=200, show_default=True)
@click.option("--reloads", "reload_count", default=40, show_default=True)
@click.option("--drains", "drain_count", default=10, show_default=True, help="Drains run after the stages.")
@click.option("--stages", "stage_count", default=10, show_default=True, help="Resources are measured after each.")
@click.option("--seed", default=0, show_default=True)
@click.option("--target", default=MODEL, show_default=True)
@click.option("--draft", default=MODEL, show_default=True)
@click.option("--log", "log_path", type=click.Path(path_type=Path), help="Keep the daemon's log in this file.")
def main(
    request_count: int,
    fault_count: int,
    reload_count: int,
    drain_count: int,
    stage_count: int,
    seed: int,
    target: str,
    draft: str,
    log_path: Path | None,
) -> None:
    rng = random.Random(seed)
    start_time = time.monotonic()
    requests = [create_request(rng) for _ in range(request_count)]
    outcome_counts = Counter[str]()
    fault_counts = Counter[str]()
    usage_by_stage = []
    with ExitStack() as stack:
        daemon = stack.enter_context(start_daemon(target, draft, log_path))
        expected_results = daemon.client.generate_many([request.fields for request in requests], speculation=False)
        workload = list(zip(requests, expected_results, strict=True))

        for stage_index in range(stage_count):
            stage_workload = workload[stage_index::stage_count]
            stage_fault_count = len(range(stage_index, fault_count, stage_count))
            stage_reload_count = len(range(stage_index, reload_count, stage_count))
            faults = create_faults(rng, stage_fault_count, stage_reload_count, len(stage_workload))
            outcomes, descriptions = run_stage(daemon, stage_workload, faults)
            outcome_counts.update(outcomes)
            fault_counts.update(descriptions)
            usage_by_stage.append(daemon.measure_resources())
            summary = f"{dict(outcome_counts)}, {fault_counts.total()} faults, {usage_by_stage[-1]}"
            print(f"Stage {stage_index + 1}: {summary}", file=sys.stderr)
        status = daemon.client.status()

        drain_faults = itertools.cycle([("target", "kill"), ("target", "freeze"), ("draft", "kill")])
        for drain_index in range(drain_count):
            if drain_index > 0:
                daemon = stack.enter_context(start_daemon(target, draft, log_path))
            fault = Fault(*next(drain_faults), request_index=0, delay_seconds=rng.uniform(0, 1))
            drain_workload = rng.sample(workload, min(DRAIN_REQUEST_COUNT, request_count))
            outcomes, description = run_drain(daemon, drain_workload, fault)
            outcome_counts.update(outcomes)
            fault_counts[description] += 1

    report = {
        "outcomes": outcome_counts,
        "faults": dict(sorted(fault_counts.items())),
        "finished_reloads": status["reloads"]["count"],
        "accepted_draft_tokens": status["totals"]["accepted"],
        "resources": usage_by_stage,
        "seconds": round(time.monotonic() - start_time),
        "problems": list_problems(outcome_counts, usage_by_stage, has_reloads=reload_count > 0),
    }
    print(json.dumps(report))
    sys.exit(1 if report["problems"] else 0)


if __name__ == "__main__":
    main()
