"""Identifies the sender of a request. Clients get fair shares of the daemon, and never share cached prefixes."""

import hashlib
import secrets
from dataclasses import dataclass

ID_BITS = 56


@dataclass(frozen=True, slots=True)
class ClientIdentity:
    name: str  # for the log
    id: int  # the unit of fair scheduling
    cache_salt: int  # a prefix is reused only among requests with the same value

    def derive_cache_salt(self, request_salt: str | None) -> int:
        """Return the salt of a request whose `cache_salt` field is `request_salt`. No other client can obtain it."""
        return self.cache_salt if request_salt is None else _hash_to_int("request", self.cache_salt, request_salt)


def identify_socket_user(uid: int) -> ClientIdentity:
    client_id = _hash_to_int("socket", uid)
    return ClientIdentity(f"uid {uid}", client_id, client_id)


def identify_api_key(key: str, key_number: int) -> ClientIdentity:
    """Return an identity that depends on `key` alone, since a reload can give `key_number` to another key."""
    client_id = _hash_to_int("key", key)
    return ClientIdentity(f"HTTP key {key_number}", client_id, client_id)


def identify_http_user(uid: int | None, forwarded_for: list[str]) -> ClientIdentity:
    """Return the identity of a request without a key. If `uid` is unknown, the request shares no prefix.

    `forwarded_for` holds the X-Forwarded-For headers, which separate the prefixes of the users behind one proxy.
    """
    client_id = _hash_to_int("http", uid)
    if uid is None:
        return ClientIdentity("HTTP", client_id, secrets.randbits(ID_BITS))
    return ClientIdentity(f"HTTP uid {uid}", client_id, _hash_to_int("http", uid, forwarded_for))


def _hash_to_int(*parts: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[: ID_BITS // 8], "big")
