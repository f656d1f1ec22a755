"""systemd's notification, reload, socket activation, journal and credential protocols, against real processes."""

import os
import re
import signal
import socket
import subprocess
import tempfile
import uuid
from pathlib import Path

import pytest

import specd
from specd.config.settings import ServeSettings
from specd.daemon.http.auth import read_api_keys
from specd.systemd.keys import get_key_copy_path
from tests.support.command import SPECD_EXECUTABLE, TIMEOUT_SECONDS, run_command, start_command, wait_until
from tests.support.serving import start_daemon
from tests.systemd.markers import requires_systemd


def receive_until(notify_socket, expected_assignment):
    """Return the assignments that arrive on `notify_socket`, through the datagram with `expected_assignment`."""
    assignments = []
    while expected_assignment not in assignments:
        assignments += notify_socket.recv(4096).decode().splitlines()
    return assignments


def test_daemon_notifies_loading_readiness_watchdog_reload_and_stop(tiny_model, tmp_path):
    socket_name = uuid.uuid4().hex
    config_path = tmp_path / "config.toml"
    config_path.touch()
    env = {"NOTIFY_SOCKET": f"@{socket_name}", "WATCHDOG_USEC": 300_000, "RUNTIME_DIRECTORY": tmp_path}
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as notify_socket:
        notify_socket.bind(f"\0{socket_name}")
        notify_socket.settimeout(TIMEOUT_SECONDS)
        with start_daemon("--target", tiny_model, "--config", config_path, env=env, wait_until_ready=False) as daemon:
            assignments = receive_until(notify_socket, "READY=1")
            assert {worker["state"] for worker in daemon.client.status()["workers"].values()} == {"ready"}
            assert "EXTEND_TIMEOUT_USEC=60000000" in assignments
            assert "STATUS=Loading the models" in assignments
            assert "NOTIFY_SOCKET" not in daemon.get_worker("target").environ()
            for _ in range(3):
                receive_until(notify_socket, "WATCHDOG=1")

            def run_exec_reload(config_text):
                config_path.write_text(config_text)
                return run_command("service", "--reload-pid", daemon.command.pid, env={"RUNTIME_DIRECTORY": tmp_path})

            for config_text, expected_error in (
                ("max_queue = -1", "max_queue"),
                (f"draft = '{tmp_path}'", "config.json"),
            ):
                completed = run_exec_reload(config_text)
                assert completed.returncode == 1
                assert expected_error in completed.stderr
                assert "RELOADING=1" in receive_until(notify_socket, "READY=1")
            assert run_exec_reload("drain_seconds = 100").returncode == 0

            daemon.command.terminate()
            assert "EXTEND_TIMEOUT_USEC=115000000" in receive_until(notify_socket, "STOPPING=1")
            assert daemon.command.wait() == 0


def test_exec_reload_fails_if_daemon_exits(tmp_path):
    with (
        subprocess.Popen(["sleep", "300"], preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL)) as process,
        start_command("service", "--reload-pid", process.pid, env={"RUNTIME_DIRECTORY": tmp_path}) as command,
    ):
        process.wait()
        completed = command.finish()
    assert completed.returncode == 1
    assert "exited before it finished the reload" in completed.stderr


@requires_systemd
def test_first_request_activates_daemon_and_socket_remains_after_exit(tiny_model):
    with tempfile.TemporaryDirectory() as directory:
        socket_path = Path(directory, "socket")
        setenv_flags = [f"--setenv={name}" for name in ("XDG_CACHE_HOME", "PYTHONPATH") if name in os.environ]
        serve_command = [SPECD_EXECUTABLE, "serve", "--target", tiny_model, "--draft", "none"]
        with subprocess.Popen(["systemd-socket-activate", "-l", socket_path, *setenv_flags, *serve_command]) as process:
            try:
                wait_until(socket_path.exists)
                result = specd.Client(socket_path, timeout=TIMEOUT_SECONDS).generate("fox", max_tokens=4)
                assert len(result.token_ids) == 4
            finally:
                process.send_signal(signal.SIGTERM)
        assert process.returncode == 0
        assert socket_path.is_socket()


def test_journal_log_lines_have_syslog_priority(tmp_path):
    journal_path = tmp_path / "journal"
    with journal_path.open("w") as journal:
        journal_stat = os.fstat(journal.fileno())
        env = os.environ | {"JOURNAL_STREAM": f"{journal_stat.st_dev}:{journal_stat.st_ino}"}
        subprocess.run([SPECD_EXECUTABLE, "serve", "--target", "no\nsuch"], stderr=journal, env=env)
    assert re.fullmatch(r"<3>The model 'no\\nsuch' is neither.*\n", journal_path.read_text())


def test_api_keys_prefer_file_then_unit_copy_then_credential(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("specd.systemd.keys.COPY_DIRECTORY", tmp_path)
    monkeypatch.setenv("CREDENTIALS_DIRECTORY", str(tmp_path))
    key_file = tmp_path / "keys"
    paths_by_key = {"credential": tmp_path / "api_keys", "copy": get_key_copy_path(key_file), "file": key_file}
    for key, path in paths_by_key.items():
        path.write_text(key)
        assert read_api_keys(ServeSettings(api_key_file=str(key_file))) == (key,)
    assert "only a restart refreshes" in caplog.text
    paths_by_key["credential"].unlink()
    with pytest.raises(specd.SettingError, match="Cannot read the key file"):
        read_api_keys(ServeSettings(api_key_file=str(tmp_path / "other_keys")))


def test_token_credential_is_sent_to_hub(tmp_path):
    (tmp_path / "hf_token").write_text("hf_secret")
    with socket.create_server(("127.0.0.1", 0)) as hub:
        hub.settimeout(TIMEOUT_SECONDS)
        endpoint = f"http://127.0.0.1:{hub.getsockname()[1]}"
        env = {"CREDENTIALS_DIRECTORY": tmp_path, "HF_ENDPOINT": endpoint, "HF_TOKEN": ""}
        with start_daemon("--target", "some/model", env=env, wait_until_ready=False):
            request = b""
            while b"some/model" not in request:
                with hub.accept()[0] as connection:
                    request = connection.recv(4096)
    assert b"Bearer hf_secret" in request
