"""With a full disk, no home directory or little memory, a command works or its error says what to do."""

import os
import shlex
import shutil
import subprocess
import uuid
from contextlib import contextmanager
from pathlib import Path

import pytest

from specd.ipc.addresses import get_user_socket_path
from tests.support.command import generate_json, get_error_line, wait_until
from tests.support.models import SMOLLM_135M
from tests.support.serving import start_daemon

REQUEST_ARGUMENTS = ["--max-tokens", 8, "the fox"]
MOUNT_NAMESPACE = ["unshare", "--map-root-user", "--mount"]
UNKNOWN_USER_NAMESPACE = ["unshare", "--map-user=54321"]  # a uid without a passwd entry
requires_namespaces = pytest.mark.skipif(
    not shutil.which("unshare") or subprocess.run([*MOUNT_NAMESPACE, "true"], capture_output=True).returncode != 0,
    reason="this user cannot create namespaces",
)


def create_launcher(setup_script, namespace=()):
    """Return a command prefix that runs the shell script `setup_script` in `namespace`, and then the command."""
    return [*namespace, "sh", "-ec", f'{setup_script}; exec "$@"', "sh"]


def create_tmpfs_launcher(directory, mount_options):
    """Return a command prefix that mounts a private tmpfs at `directory`."""
    return create_launcher(f"mount -t tmpfs -o {mount_options} disk {shlex.quote(str(directory))}", MOUNT_NAMESPACE)


@contextmanager
def create_memory_cgroup(limit_megabytes):
    """Yield a command prefix that joins a new child of this process's cgroup, with that memory limit."""
    entries = [line.split(":") for line in Path("/proc/self/cgroup").read_text().splitlines()]
    _, controller, parent_name = next((entry for entry in entries if entry[1] == "memory"), entries[-1])
    cgroup = Path("/sys/fs/cgroup", controller, parent_name.lstrip("/"), f"specd-test-{uuid.uuid4().hex}")
    limit_path = cgroup / ("memory.limit_in_bytes" if controller else "memory.max")
    if not os.access(cgroup.parent / limit_path.name, os.W_OK):
        pytest.skip("this user cannot create cgroups")
    cgroup.mkdir()
    try:
        if not limit_path.exists():
            pytest.skip("this cgroup's children cannot have a memory limit")
        limit_path.write_text(str(limit_megabytes * 10**6))
        yield create_launcher(f"echo $$ > {cgroup}/cgroup.procs")
    finally:
        wait_until(lambda: not (cgroup / "cgroup.procs").read_text())
        cgroup.rmdir()


@requires_namespaces
@pytest.mark.parametrize(
    ("mount_options", "expected_error"),
    [
        ("size=100k", "larger disk"),
        ("size=400k", "No space left on device. Free disk space"),
        ("ro", "Read-only file system"),
    ],
)
def test_full_or_read_only_cache_disk_is_reported(tiny_model, tmp_path, mount_options, expected_error):
    launcher = create_tmpfs_launcher(tmp_path, mount_options)
    env = {"XDG_CACHE_HOME": tmp_path}
    error_line = get_error_line(
        "--target", tiny_model, "--draft", "none", *REQUEST_ARGUMENTS, env=env, launcher=launcher
    )
    assert expected_error in error_line
    assert "XDG_CACHE_HOME" in error_line


@requires_namespaces
def test_read_only_home_fails_only_for_downloads(tiny_model, tmp_path):
    env = {"HOME": tmp_path, "HF_HOME": tmp_path / "downloads", "HF_HUB_CACHE": tmp_path / "downloads/hub"}
    launcher = create_tmpfs_launcher(tmp_path, "ro")
    error_line = get_error_line("--target", SMOLLM_135M, *REQUEST_ARGUMENTS, env=env, launcher=launcher)
    assert "point HF_HOME at another directory" in error_line
    assert generate_json("--target", tiny_model, *REQUEST_ARGUMENTS, env=env, launcher=launcher)["token_ids"]


@requires_namespaces
def test_user_without_home_directory_needs_only_xdg_variables(tiny_model, tmp_path):
    def create_options(unset_variables):
        return {"launcher": create_launcher(f"unset {unset_variables}", UNKNOWN_USER_NAMESPACE), "cwd": tmp_path}

    options = create_options("HOME HF_HOME HF_HUB_CACHE XDG_CACHE_HOME XDG_CONFIG_HOME")
    assert "Set HOME or XDG_CACHE_HOME" in get_error_line("--target", tiny_model, *REQUEST_ARGUMENTS, **options)
    assert "Set HOME or XDG_CONFIG_HOME" in get_error_line("--user", name="service", **options)
    assert "Set HOME, or HF_HOME" in get_error_line("--target", SMOLLM_135M, *REQUEST_ARGUMENTS, **options)
    assert "neither a directory" in get_error_line("--target", "~/model", *REQUEST_ARGUMENTS, **create_options("HOME"))
    assert generate_json("--target", tiny_model, *REQUEST_ARGUMENTS, **create_options("HOME HF_HOME"))["token_ids"]
    assert not list(tmp_path.iterdir())


def test_runtime_directory_too_long_for_socket_falls_back_to_tmp(tmp_path, monkeypatch):
    runtime_directory = tmp_path / ("r" * 150)
    runtime_directory.mkdir()
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(runtime_directory))
    assert get_user_socket_path() == Path(f"/tmp/specd-{os.getuid()}/specd.sock")


# `slow_daemon` packs the weights and compiles the kernels, outside the memory limit.
@pytest.mark.usefixtures("slow_daemon")
def test_cgroup_memory_limit_reduces_context_or_is_reported():
    with create_memory_cgroup(400) as launcher:
        error_line = get_error_line("--target", SMOLLM_135M, *REQUEST_ARGUMENTS, launcher=launcher)
        assert "GB is available. Free some, or use" in error_line
    with create_memory_cgroup(600) as launcher, start_daemon("--target", SMOLLM_135M, launcher=launcher) as daemon:
        max_context = daemon.client.status()["settings"]["max_context"]
        assert 256 <= max_context < 8192
        prompt_token_ids = [7] * min(max_context - 9, 1000)
        assert daemon.client.generate(prompt_token_ids, max_tokens=8, ignore_eos=True).finish_reason
        assert daemon.client.status()["workers"]["target"]["restarts"] == 0


def test_two_daemons_start_concurrently_on_one_cache(model_copy):
    arguments = ["--target", model_copy, "--draft", "none"]
    with start_daemon(*arguments, wait_until_ready=False) as first, start_daemon(*arguments) as second:
        first.wait_until(lambda status: status["state"] == "ready")
        expected_text = first.client.generate("fox", max_tokens=20).text
        assert second.client.generate("fox", max_tokens=20).text == expected_text
        first.command.terminate()
        assert first.command.wait() == 0
        assert second.client.generate("fox", max_tokens=20).text == expected_text
