"""`specd service --install` as a command, below a temporary root."""

import stat

import pytest

from specd.config.loader import read_config_file
from tests.cli.in_process import invoke_failing_command
from tests.support.command import run_command
from tests.systemd.markers import requires_root, requires_systemd


@requires_systemd
@requires_root
def test_install_creates_account_config_and_token_and_keeps_edits(tiny_model, tmp_path):
    config_path = tmp_path / "etc/specd/config.toml"
    token_path = tmp_path / "etc/specd/hf_token"
    service_unit_path = tmp_path / "etc/systemd/system/specd.service"
    install_flags = ["--install", "--root", tmp_path]
    setting_flags = ["--target", tiny_model.name, "--template-variables", '{"enable_thinking": false}']

    env = {"HF_TOKEN": "hf_secret"}
    completed = run_command("service", *install_flags, *setting_flags, cwd=tiny_model.parent, env=env)

    assert completed.returncode == 0, completed.stderr
    expected_config = {"target": str(tiny_model), "template_variables": {"enable_thinking": False}}
    assert read_config_file(config_path) == expected_config
    assert token_path.read_text() == "hf_secret"
    assert stat.S_IMODE(token_path.stat().st_mode) == 0o600
    assert all("specd:" in (tmp_path / "etc" / name).read_text() for name in ("passwd", "group"))
    service_unit = service_unit_path.read_text()
    socket_unit = service_unit_path.with_name("specd.socket").read_text()
    assert "LoadCredential=hf_token:/etc/specd/hf_token" in service_unit
    assert "SocketGroup=specd" in socket_unit
    assert "hf_secret" not in "".join([service_unit, socket_unit, config_path.read_text(), completed.stderr])

    edited_config = f"target = '{tiny_model}'\ndrain_seconds = 100  # mine\n"
    config_path.write_text(edited_config)
    env = {"HF_TOKEN": "", "HF_TOKEN_PATH": tmp_path / "none"}
    assert run_command("service", *install_flags, env=env).returncode == 0
    assert config_path.read_text() == edited_config
    assert token_path.read_text() == "hf_secret"
    assert "TimeoutStopSec=115" in service_unit_path.read_text()
    assert "exists, with a different max_queue" in invoke_failing_command("service", *install_flags, "--max-queue", 1)


@pytest.mark.parametrize(
    ("flags", "expected_error"),
    [
        (["--http", "0.0.0.0:8000"], "needs a key"),
        (["--target", "./nosuch"], "not a directory"),
        (["--target-cores", "all"], "core numbers"),
        (["--template-variables", '{"a": null}'], "contains a null"),
    ],
)
def test_invalid_flag_installs_nothing(tmp_path, flags, expected_error):
    assert expected_error in invoke_failing_command("service", "--install", "--root", tmp_path, *flags)
    assert not list(tmp_path.iterdir())
