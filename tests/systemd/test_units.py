"""The generated unit files, checked with systemd-analyze where it is installed."""

import re
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest

import specd
from specd.config.settings import ServeSettings
from specd.systemd.keys import get_key_copy_path
from specd.systemd.units import InstallLayout, render_service_unit
from tests.cli.in_process import invoke_command
from tests.systemd.markers import requires_systemd

SYSTEM_LAYOUT = InstallLayout(False, Path("/units"), Path("/etc/config"), Path("/etc/token"))
USER_LAYOUT = replace(SYSTEM_LAYOUT, is_user_unit=True)


def save_printed_units(directory, *arguments):
    """Save the units that `specd service` prints in `directory`, and return the service's path and the socket's."""
    completed = invoke_command("service", *arguments, "--root", directory)
    for path, text in re.findall(r"^# (/.*)\n((?:(?!# /).*\n)+)", completed.stdout, re.MULTILINE):
        (directory / Path(path).name).write_text(text)
    return directory / "specd.service", directory / "specd.socket"


@requires_systemd
@pytest.mark.parametrize("manager_flags", [[], ["--user"]], ids=["system", "user"])
def test_units_pass_systemd_verification(tmp_path, manager_flags):
    model_directory = tmp_path / "100% my model"
    model_directory.mkdir()
    setting_flags = ["--target", model_directory, "--api-key-file", tmp_path / "100% my keys"]
    unit_paths = save_printed_units(tmp_path, *manager_flags, *setting_flags)
    command = ["systemd-analyze", "verify", *manager_flags, *unit_paths]
    completed = subprocess.run(command, capture_output=True, text=True)
    assert [line for line in completed.stderr.splitlines() if "specd" in line] == []
    assert completed.returncode == 0


@requires_systemd
def test_system_unit_has_exposure_level_ok_or_better(tmp_path):
    service_path, _ = save_printed_units(tmp_path)
    command = ["systemd-analyze", "security", "--offline=true", service_path]
    completed = subprocess.run(command, capture_output=True, text=True)
    assert re.search(r"Overall exposure level.*: [\d.]+ (OK|SAFE|PERFECT)", completed.stdout), completed


def test_service_unit_has_restart_kill_and_directory_directives(tmp_path):
    service_path, _ = save_printed_units(tmp_path)
    lines = set(service_path.read_text().splitlines())
    assert {"RestartPreventExitStatus=2 78", "KillMode=mixed", "OOMPolicy=continue"} <= lines
    assert {"RuntimeDirectory=specd/workers", "Environment=XDG_CACHE_HOME=%C"} <= lines
    assert not any(line.startswith(("MemoryDenyWriteExecute", "PrivateDevices")) for line in lines)


def test_sandbox_exposes_installation_in_home_directory_with_escaped_path():
    installation_directory = Path("/home/al/100% mine")
    required_directories = [installation_directory, installation_directory / ".venv", Path("/usr")]
    unit = render_service_unit(SYSTEM_LAYOUT, installation_directory / "specd", required_directories, ServeSettings())
    assert re.findall("BindReadOnlyPaths=(.*)", unit) == ['"/home/al/100%% mine"']


def test_path_with_newline_is_rejected():
    with pytest.raises(specd.SettingError, match="cannot contain the path"):
        render_service_unit(SYSTEM_LAYOUT, Path("/a\nUser=root"), [], ServeSettings())


@pytest.mark.parametrize(
    ("address", "expected_capabilities"), [("127.0.0.1:8000", ""), ("127.0.0.1:80", "CAP_NET_BIND_SERVICE")]
)
def test_system_unit_allows_netlink_and_privileged_port_only_if_configured(address, expected_capabilities):
    unit = render_service_unit(SYSTEM_LAYOUT, Path("/specd"), [], ServeSettings(http=address))
    assert re.findall(r"^\w*Capabilit\w*=(.*)", unit, re.MULTILINE) == [expected_capabilities] * 2
    assert re.search("^RestrictAddressFamilies=.* AF_NETLINK", unit, re.MULTILINE)


def test_exec_reload_refreshes_key_copy_first_in_system_unit_only():
    settings = ServeSettings(api_key_file="/etc/keys")
    copy_command = f'+install -D -T -m 0400 -o specd "/etc/keys" {get_key_copy_path(Path("/etc/keys"))}'
    for layout, expected_copies in ((SYSTEM_LAYOUT, [copy_command]), (USER_LAYOUT, [])):
        unit = render_service_unit(layout, Path("/specd"), [], settings)
        assert re.findall("ExecStartPre=(.*)", unit) == expected_copies
        assert re.findall("ExecReload=(.*)", unit) == [*expected_copies, '"/specd" service --reload-pid $MAINPID']
