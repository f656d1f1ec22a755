"""Binds the TCP ports, before any model is loaded. A port that other machines can reach requires an API key."""

import socket
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from specd.config.fields import format_flag
from specd.config.settings import ServeSettings
from specd.config.validators import parse_host_port
from specd.daemon.http.auth import API_KEY_HINT, AccessPolicy, is_loopback, read_api_keys
from specd.daemon.transport.unix_listener import BACKLOG
from specd.errors import SettingError
from specd.utils.formatting import get_first_line

# The names of the settings that hold a port's address.
HTTP_SETTING = "http"
METRICS_SETTING = "metrics"


@dataclass(slots=True)
class HttpPort:
    setting_name: str
    listener: socket.socket
    url: str
    access_policy: AccessPolicy  # a reload replaces it

    def get_access_policy(self) -> AccessPolicy:
        return self.access_policy


@contextmanager
def open_ports(settings: ServeSettings) -> Iterator[list[HttpPort]]:
    """Yield a listening port for each of the settings `http` and `metrics` that is set."""
    with ExitStack() as stack:
        ports = []
        for setting_name in (HTTP_SETTING, METRICS_SETTING):
            if getattr(settings, setting_name):
                port = _open_port(setting_name, settings)
                stack.enter_context(port.listener)
                ports.append(port)
        yield ports


def validate_port_access(setting_name: str, settings: ServeSettings) -> None:
    """Raise the SettingError that `open_ports` would for the host and the API keys of one port, without binding it."""
    _, socket_address = _resolve_address(setting_name, settings)
    _read_access_policy(setting_name, socket_address[0], settings)


def reload_access_policies(ports: Sequence[HttpPort], settings: ServeSettings) -> None:
    """Reread the API keys and the allowed origins of all `ports`. If that raises, none of them changes."""
    policies = [_read_access_policy(port.setting_name, port.listener.getsockname()[0], settings) for port in ports]
    for port, policy in zip(ports, policies, strict=True):
        port.access_policy = policy


def _open_port(setting_name: str, settings: ServeSettings) -> HttpPort:
    family, socket_address = _resolve_address(setting_name, settings)
    access_policy = _read_access_policy(setting_name, socket_address[0], settings)
    try:
        listener = socket.create_server(socket_address, family=family, backlog=BACKLOG)
    except OSError as error:
        reason = get_first_line(error.strerror or error).partition(" (while")[0]
        address = getattr(settings, setting_name)
        raise SettingError(f"Cannot listen on {address} for {format_flag(setting_name)}: {reason}.") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)  # accepted connections inherit it
    host, port_number = listener.getsockname()[:2]
    url_host = f"[{host}]" if ":" in host else host
    return HttpPort(setting_name, listener, f"http://{url_host}:{port_number}", access_policy)


def _read_access_policy(setting_name: str, ip_address: str, settings: ServeSettings) -> AccessPolicy:
    """Return the policy of the port of `setting_name`, whose host has resolved to `ip_address`."""
    address = getattr(settings, setting_name)
    api_keys = read_api_keys(settings)
    is_local = is_loopback(ip_address)
    if not is_local and not api_keys:
        flag = format_flag(setting_name)
        raise SettingError(f"{flag} {address} is open to other machines, so it needs a key. {API_KEY_HINT}")
    if is_local and setting_name == METRICS_SETTING:
        api_keys = ()  # a key would also give the monitoring system access to the model
    host, _ = parse_host_port(address)
    return AccessPolicy(api_keys, tuple(settings.allow_origin or ()), host)


def _resolve_address(setting_name: str, settings: ServeSettings) -> tuple[socket.AddressFamily, tuple[str, int]]:
    """Return the address family and the socket address of `setting_name`, preferring IPv4."""
    address = getattr(settings, setting_name)
    try:
        candidates = socket.getaddrinfo(*parse_host_port(address), type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise SettingError(f"{format_flag(setting_name)} is {address}, whose host cannot be resolved.") from error
    family, *_, socket_address = min(candidates)  # AF_INET sorts before AF_INET6
    return family, socket_address  # type: ignore[return-value]
