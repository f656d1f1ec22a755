"""Finds the user at the other end of a local TCP connection, through the kernel's sock_diag(7) interface."""

import ipaddress
import logging
import socket
import struct
from functools import cache

NETLINK_SOCK_DIAG = 4
SOCK_DIAG_BY_FAMILY = 20
NLM_F_REQUEST = 1
TCP_ESTABLISHED = 1
ALL_STATES = 0xFFFFFFFF
NO_COOKIE = b"\xff" * 8
HEADER = struct.Struct("=IHHII")  # nlmsghdr: length, type, flags, sequence number, port id
REQUEST = struct.Struct("=BBxxI48s")  # inet_diag_req_v2: family, protocol, states, socket id
SOCKET_ID = struct.Struct("!HH16s16s4x8s")  # inet_diag_sockid: two ports, two addresses, cookie
RESPONSE = struct.Struct("=xB62xI")  # inet_diag_msg: state, uid

Address = tuple[str, int]


def get_tcp_peer_uid(peer: Address, local: Address) -> int | None:
    """Return the uid that owns the socket connected from `peer` to `local`, or None if this host has no such socket."""
    try:
        peer_host = ipaddress.ip_address(peer[0])
        local_host = ipaddress.ip_address(local[0])
    except ValueError:
        return None
    family = socket.AF_INET if peer_host.version == 4 else socket.AF_INET6
    socket_id = SOCKET_ID.pack(peer[1], local[1], peer_host.packed, local_host.packed, NO_COOKIE)
    request = REQUEST.pack(family, socket.IPPROTO_TCP, ALL_STATES, socket_id)
    header = HEADER.pack(HEADER.size + len(request), SOCK_DIAG_BY_FAMILY, NLM_F_REQUEST, 0, 0)
    try:
        with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, NETLINK_SOCK_DIAG) as netlink:
            netlink.send(header + request)
            response = netlink.recv(4096, socket.MSG_DONTWAIT)  # the kernel responds before send returns
    except OSError as error:
        _warn_once(f"AF_NETLINK is unavailable ({error.strerror})")
        return None
    if HEADER.unpack_from(response)[1] != SOCK_DIAG_BY_FAMILY:
        _warn_once("the kernel does not list its socket")
        return None
    state, uid = RESPONSE.unpack_from(response, HEADER.size)
    # A closed socket reports uid 0, and the lookup falls back to a listening socket on the same port.
    return uid if state == TCP_ESTABLISHED else None


@cache
def _warn_once(cause: str) -> None:
    logging.getLogger("specd").warning(
        "Cannot find the user of an HTTP connection: %s. Without an API key, its requests get no prefix caching.",
        cause,
    )
