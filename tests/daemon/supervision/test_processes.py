"""The placement, environment and lifetime of worker processes."""

import os
import signal
import stat
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import pytest

import specd
from specd.daemon.supervision import watchdog
from specd.daemon.supervision.runtime_directory import create_runtime_directory
from specd.ipc.channel import Channel
from specd.ipc.messages import LogMessage
from specd.worker.timed_backend import TimedBackend
from tests.support.command import TIMEOUT_SECONDS, run_generate, start_command, wait_until
from tests.support.models import SMOLLM_135M

SAMPLED_PROMPT_ARGUMENTS = ["--temperature", 0.7, "--seed", 3, "--raw", "the fox"]


@pytest.fixture
def start_long_generation(long_context_model, throttled_hooks):
    """A function that starts a `specd generate`, with a draft model, whose output outlasts the test."""

    def start_generation(*arguments, **options):
        models = ["--target", long_context_model, "--draft", long_context_model]
        arguments = [*models, *SAMPLED_PROMPT_ARGUMENTS, *arguments]
        return start_command("generate", *arguments, env=throttled_hooks.env, **options)

    return start_generation


@pytest.fixture(scope="module")
def expected_output(tiny_model):
    arguments = ["--target", tiny_model, "--max-tokens", 100, "--no-speculation"]
    return run_generate(*arguments, *SAMPLED_PROMPT_ARGUMENTS).stdout


def read_first_output(command):
    """Return the text that `command` has written so far, once there is any. A fixed size could split a character."""
    return command.stdout.read(65_536).decode()


def assert_quiet_exit(completed, expected_status):
    assert completed.returncode == expected_status
    assert all(line.startswith(("Loaded", "Downloading")) for line in completed.stderr.splitlines())


def read_thread_statuses(pid):
    """Return the status of each thread from its state on, which includes its context switch counts."""
    return [(task / "status").read_text().split("State:")[1] for task in Path(f"/proc/{pid}/task").iterdir()]


def list_sockets_and_pipes(pid):
    targets = set()
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            targets.add(str(link.readlink()))
    return {target for target in targets if target.startswith(("socket:", "pipe:"))}


def test_workers_are_pinned_to_their_cores_and_sockets_are_private(start_long_generation):
    cores = {"target": min(os.sched_getaffinity(0)), "draft": max(os.sched_getaffinity(0))}
    with start_long_generation("--target-cores", cores["target"], "--draft-cores", cores["draft"]) as command:
        read_first_output(command)
        for role, core in cores.items():
            threads = command.wait_for_worker(role).threads()
            assert {frozenset(os.sched_getaffinity(thread.id)) for thread in threads} == {frozenset([core])}
        runtime_directory = Path(command.wait_for_worker("target").cwd())
        assert stat.S_IMODE(runtime_directory.stat().st_mode) == 0o700
        assert [path.is_socket() for path in runtime_directory.iterdir()] == [True] * 3
        command.terminate()
        command.finish()
    assert not runtime_directory.exists()


def test_idle_worker_does_not_spin():
    models = ["--target", SMOLLM_135M, "--draft", SMOLLM_135M]
    prompt_arguments = ["--temperature", 0.7, "--seed", 3, "Write a long story about a fox."]
    with start_command("generate", *models, *prompt_arguments) as command:
        read_first_output(command)
        target = command.wait_for_worker("target")
        draft_pid = command.wait_for_worker("draft").pid
        target.suspend()

        def is_draft_asleep():
            statuses = read_thread_statuses(draft_pid)
            if any(status.split()[0] != "S" for status in statuses):
                return False
            return all(statuses == read_thread_statuses(draft_pid) for _ in range(200))

        wait_until(is_draft_asleep, timeout_seconds=20)
        target.resume()


@pytest.mark.parametrize("phase", ["loading", "streaming"])
def test_no_worker_outlives_a_killed_command(start_long_generation, phase):
    with start_long_generation() as command:
        command.wait_for_worker("draft")
        if phase == "streaming":
            read_first_output(command)
            command.wait_for_worker("target").suspend()  # so that it cannot detect its parent's exit itself
        command.kill()
        wait_until(lambda: not command.find_processes(), timeout_seconds=10)


@pytest.mark.parametrize("phase", ["loading", "streaming"])
def test_sigint_exits_quietly(start_long_generation, phase):
    with start_long_generation(start_new_session=True) as command:
        if phase == "loading":
            command.wait_for_worker("draft")
        else:
            read_first_output(command)
        os.killpg(command.pid, signal.SIGINT)
        assert_quiet_exit(command.finish(), 130)


def test_closed_stdout_exits_quietly(start_long_generation):
    with start_long_generation() as command:
        read_first_output(command)
        command.stdout.close()
        assert_quiet_exit(command.finish(), 141)


@pytest.mark.parametrize("role", ["target", "draft"])
def test_worker_killed_while_loading_is_reported(tiny_model, role):
    with start_command("generate", "--target", tiny_model, "--draft", tiny_model, "hi") as command:
        command.wait_for_worker(role).kill()
        completed = command.finish()
    assert completed.returncode == 1
    (line,) = completed.stderr.splitlines()
    assert f"While loading, the {role} process was killed by SIGKILL" in line


def test_worker_crash_while_loading_is_reported_with_its_last_output_line(tiny_model, tmp_path):
    (tmp_path / "numba.py").write_text("raise ImportError('a broken installation')")
    completed = run_generate("--target", tiny_model, "--draft", "none", "hi", env={"PYTHONPATH": tmp_path})
    assert completed.stderr.endswith("the target process exited with status 1: ImportError: a broken installation.\n")


def test_worker_hang_while_loading_is_reported(tiny_model, hooks):
    hooks.set_daemon_constant(watchdog, "LOADING_IDLE_TIMEOUT_SECONDS", 2)
    with start_command("generate", "--target", tiny_model, "hi", env=hooks.env) as command:
        command.wait_for_worker("target").suspend()
        completed = command.finish()
    assert completed.returncode == 1
    assert "While loading, the target process hung" in completed.stderr


@pytest.mark.parametrize("role", ["target", "draft"])
def test_worker_crash_during_stream_is_reported_and_preserves_output(tiny_model, hooks, expected_output, role):
    arguments = ["--target", tiny_model, "--draft", tiny_model, "--max-tokens", 100, *SAMPLED_PROMPT_ARGUMENTS]
    with ExitStack() as stack:
        with hooks.stall_target():
            command = stack.enter_context(start_command("generate", *arguments, env=hooks.env))
            first_output = read_first_output(command)
            worker = command.wait_for_worker(role)
            worker.kill()
            wait_until(lambda: not worker.is_running())  # the daemon has reaped it
        completed = command.finish()
    assert first_output + completed.stdout == expected_output
    assert f"The {role} process was killed" in completed.stderr


def test_worker_output_is_not_shown(tiny_model, daemon, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys\nif '-m' in sys.orig_argv: print('noise' * 10**6)")
    completed = run_generate("--target", tiny_model, "--max-tokens", 9, "fox", env={"PYTHONPATH": tmp_path})
    assert completed.stdout.strip() == daemon.client.generate("fox", max_tokens=9).text.strip()
    assert "noise" not in completed.stderr


def test_worker_inherits_no_stdin_or_socket(daemon):
    daemon_pid = daemon.command.pid
    target = daemon.get_worker("target")
    assert Path(f"/proc/{daemon_pid}/fd/0").readlink() != Path(f"/proc/{target.pid}/fd/0").readlink()
    shared_descriptors = list_sockets_and_pipes(target.pid) & list_sockets_and_pipes(daemon_pid)
    assert len(shared_descriptors) == 1  # the pipe that signals the worker's exit
    assert target.environ()["OPENBLAS_NUM_THREADS"] == target.environ()["OMP_NUM_THREADS"] == "1"


def test_backend_is_warmed_up_before_use(tiny_model, backend_factory, monkeypatch):
    backend = backend_factory(tiny_model)
    original_forward = backend.forward
    batches = []

    def record_forward(spans):
        batches.append(spans)
        return original_forward(spans)

    monkeypatch.setattr(backend, "forward", record_forward)
    assert TimedBackend(backend).drain_pass_timings() == ()
    assert len(batches) > 1


def test_workers_outlive_the_thread_that_launched_them(tiny_model):
    with ExitStack() as stack:
        with ThreadPoolExecutor(1) as executor:
            client = executor.submit(stack.enter_context, specd.launch(target=tiny_model)).result()
        client.generate("fox", max_tokens=50)
        assert [worker["restarts"] for worker in client.status()["workers"].values()] == [0, 0]


def test_channel_neither_blocks_nor_drops_while_peer_is_not_reading():
    with create_runtime_directory() as directory, closing(Channel(f"ipc://{directory}/socket")) as sender:
        for index in range(5000):
            sender.send(LogMessage(f"{index:<1000}"))
        with closing(Channel(f"ipc://{directory}/socket", bind=True)) as receiver:
            assert [int(receiver.receive(TIMEOUT_SECONDS).text) for _ in range(5000)] == list(range(5000))
