"""Renders the socket unit and the service unit."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from specd.config.settings import ServeSettings
from specd.config.validators import parse_host_port
from specd.daemon.transport.unix_listener import BACKLOG
from specd.errors import SettingError
from specd.systemd.account import SERVICE_ACCOUNT, get_device_groups
from specd.systemd.keys import get_key_copy_path
from specd.systemd.protocols import TOKEN_CREDENTIAL
from specd.systemd.sandbox import get_bind_paths

EXIT_START_FAILED = 78  # EX_CONFIG: the exit status of a daemon that never became ready
STOP_MARGIN_SECONDS = 15
FIRST_UNPRIVILEGED_PORT = 1024
DEFAULT_SOCKET_PATH = "%t/specd/specd.sock"

# specd 0.1.0 installed this text without a checksum, so any change makes --install back up those units as edited.
SOCKET_TEMPLATE = """\
[Unit]
Description=specd's client socket

[Socket]
ListenStream={path}
{access}
Backlog={backlog}
# Clients that waited for a start that failed must not trigger it again.
FlushPending=yes

[Install]
WantedBy=sockets.target
"""

SERVICE_TEMPLATE = """\
[Unit]
Description=specd, a speculative decoding daemon
Requires=specd.socket
After=specd.socket
{ordering}
[Service]
Type=notify
ExecStart={command} serve --config {config}
{key_copy}ExecReload={command} service --reload-pid $MAINPID
LoadCredential={credential}:{token}
# This also bounds a reload, which may download and compile. The daemon detects stalls itself.
TimeoutStartSec=infinity
Restart=on-failure
RestartSec=2
RestartPreventExitStatus=2 {exit_start_failed}
WatchdogSec=30
TimeoutStopSec={stop_timeout}
# Only the daemon receives SIGTERM, and it keeps running if the OOM killer kills a worker.
KillMode=mixed
OOMPolicy=continue
SyslogIdentifier=specd
NoNewPrivileges=yes
UMask=0077
# This must not contain the client socket: systemd would change the socket's group, and remove it at each stop.
RuntimeDirectory=specd/workers
RuntimeDirectoryMode=0700
Environment=TMPDIR=%t/specd/workers
CacheDirectory=specd
Environment=XDG_CACHE_HOME=%C
{sandbox}
[Install]
WantedBy={wanted_by}
Also=specd.socket
"""

KEY_COPY_TEMPLATE = """\
# The key file may be readable by root alone. A credential would not follow a reload, so root copies the file.
ExecStartPre=+install -D -T -m 0400 -o {account} "{key_file}" {copy_path}
ExecReload=+install -D -T -m 0400 -o {account} "{key_file}" {copy_path}
ExecStopPost=+rm -f {copy_path}
"""

SYSTEM_ORDERING = """\
Wants=network-online.target
After=network-online.target
"""

SYSTEM_SANDBOX_TEMPLATE = """\
Environment=HF_HOME=%C/specd/huggingface
CacheDirectoryMode=0700
User={account}
Group={account}
{groups}# The Neuron runtime locks its buffers in memory.
LimitMEMLOCK=infinity

# Not MemoryDenyWriteExecute, as the kernels are compiled at run time; nor PrivateDevices, which hides accelerators.
DevicePolicy=closed
DeviceAllow=char-neuron rw
DeviceAllow=char-nvidia* rw
ProtectSystem=strict
ProtectHome=tmpfs
{bind_mounts}PrivateTmp=yes
PrivateIPC=yes
RemoveIPC=yes
CapabilityBoundingSet={capabilities}
AmbientCapabilities={capabilities}
LockPersonality=yes
ProtectClock=yes
ProtectControlGroups=yes
ProtectHostname=yes
ProtectKernelLogs=yes
ProtectKernelModules=yes
ProtectKernelTunables=yes
ProtectProc=invisible
# AF_NETLINK is for getifaddrs(3) in collectives, and for finding the user of a local HTTP connection.
RestrictAddressFamilies=AF_UNIX AF_INET AF_INET6 AF_NETLINK
RestrictNamespaces=yes
RestrictRealtime=yes
RestrictSUIDSGID=yes
SystemCallArchitectures=native
SystemCallFilter=@system-service
SystemCallErrorNumber=EPERM
"""


@dataclass(frozen=True, slots=True)
class InstallLayout:
    """The paths of an installation's files on the running system, that is, without the prefix of --root."""

    is_user_unit: bool
    unit_directory: Path
    config_path: Path
    token_path: Path

    @property
    def socket_unit_path(self) -> Path:
        return self.unit_directory / "specd.socket"

    @property
    def service_unit_path(self) -> Path:
        return self.unit_directory / "specd.service"


def render_socket_unit(layout: InstallLayout, socket_path: str | None, group: str | None) -> str:
    """Return the socket unit's text. None selects the default `socket_path` or `group`."""
    if not group and not layout.is_user_unit:
        group = SERVICE_ACCOUNT
    if group and not re.fullmatch(r"\w[\w.-]*", group, re.ASCII):
        raise SettingError(f"socket_group is {group!r}, which is not a valid group name in a unit file.")
    access = f"SocketMode=0660\nSocketGroup={group}" if group else "SocketMode=0600"
    return SOCKET_TEMPLATE.format(path=_format_listen_path(socket_path), access=access, backlog=BACKLOG)


def is_socket_of_unit(socket_path: str | None, unit_text: str) -> bool:
    """Return whether the socket unit `unit_text` listens on `socket_path`. None means the default path."""
    return f"ListenStream={_format_listen_path(socket_path)}" in unit_text.splitlines()


def render_service_unit(
    layout: InstallLayout, executable: Path, required_paths: Sequence[Path], settings: ServeSettings
) -> str:
    """Return the service unit's text. The service reads `required_paths`, so the sandbox exposes them."""
    is_system_unit = not layout.is_user_unit
    key_file = settings.api_key_file if is_system_unit else None
    return SERVICE_TEMPLATE.format(
        ordering=SYSTEM_ORDERING if is_system_unit else "",
        command=f'"{_escape_path(executable)}"',
        config=f'"{_escape_path(layout.config_path)}"',
        credential=TOKEN_CREDENTIAL,
        token=_escape_path(layout.token_path),
        key_copy=_format_key_copy(Path(key_file)) if key_file else "",
        exit_start_failed=EXIT_START_FAILED,
        stop_timeout=get_stop_timeout(settings),
        sandbox=_format_sandbox(required_paths, settings) if is_system_unit else "",
        wanted_by="multi-user.target" if is_system_unit else "default.target",
    )


def get_stop_timeout(settings: ServeSettings) -> int:
    """Return the seconds that systemd must allow between SIGTERM and SIGKILL."""
    return math.ceil(settings.drain_seconds) + STOP_MARGIN_SECONDS


def _format_listen_path(socket_path: str | None) -> str:
    return _escape_path(socket_path) if socket_path else DEFAULT_SOCKET_PATH


def _format_key_copy(key_file: Path) -> str:
    return KEY_COPY_TEMPLATE.format(
        account=SERVICE_ACCOUNT, key_file=_escape_path(key_file), copy_path=get_key_copy_path(key_file)
    )


def _format_sandbox(required_paths: Sequence[Path], settings: ServeSettings) -> str:
    ports = [parse_host_port(address)[1] for address in (settings.http, settings.metrics) if address]
    has_privileged_port = any(0 < port < FIRST_UNPRIVILEGED_PORT for port in ports)
    bind_paths = get_bind_paths(required_paths)
    return SYSTEM_SANDBOX_TEMPLATE.format(
        account=SERVICE_ACCOUNT,
        groups="".join(f"SupplementaryGroups={group.gr_name}\n" for group in get_device_groups()),
        bind_mounts="".join(f'BindReadOnlyPaths="{_escape_path(path)}"\n' for path in bind_paths),
        capabilities="CAP_NET_BIND_SERVICE" if has_privileged_port else "",
    )


def _escape_path(path: Path | str) -> str:
    """Return `path` with systemd's specifiers escaped.

    Directives differ in what they unescape, so raise SettingError for a character that is special to any of them.
    """
    text = str(path)
    if not text.isprintable() or re.search(r"""["'\\$:]| $""", text):
        raise SettingError(f"A unit file cannot contain the path {text!r}. Use a path without \" ' \\ $ or :.")
    return text.replace("%", "%%")
