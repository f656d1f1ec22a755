"""On a loopback port without keys, each local user has a separate prefix cache."""

import json
import os
import socket
import subprocess
import sys
from urllib.parse import urlsplit

import pytest

from specd.daemon.engine.clients import identify_http_user
from specd.daemon.http.peer_uid import get_tcp_peer_uid
from tests.support.models import make_random_tokens
from tests.support.serving import send_http_request

# It imports before it changes its uid, since that user may be unable to read the environment.
CLIENT_SCRIPT = """
import encodings.idna, http.client, os, sys
os.setuid(int(sys.argv[1]))
connection = http.client.HTTPConnection(sys.argv[2])
connection.request("POST", "/v1/completions", sys.argv[3])
print(connection.getresponse().read().decode())
"""


def get_cached_tokens(response_text):
    return json.loads(response_text)["usage"]["prompt_tokens_details"]["cached_tokens"]


@pytest.mark.skipif(os.getuid() != 0, reason="only root can connect as other users")
def test_local_users_do_not_share_prefixes(daemon):
    body = json.dumps({"prompt": make_random_tokens(50, seed=11), "max_tokens": 1})
    commands = [
        [sys.executable, "-c", CLIENT_SCRIPT, uid, urlsplit(daemon.url).netloc, body] for uid in ("7", "8", "7")
    ]
    assert [get_cached_tokens(subprocess.check_output(command)) for command in commands] == [0, 0, 49]
    assert "from HTTP uid 8" in daemon.read_log()


def test_users_behind_one_proxy_do_not_share_prefixes(daemon):
    body = {"prompt": make_random_tokens(50, seed=12), "max_tokens": 1}
    addresses = ["192.0.2.1", "192.0.2.2", "192.0.2.1"]
    responses = [
        send_http_request(f"{daemon.url}/v1/completions", body, X_Forwarded_For=address)[1] for address in addresses
    ]
    assert list(map(get_cached_tokens, responses)) == [0, 0, 49]


@pytest.mark.parametrize(("family", "host"), [(socket.AF_INET, "127.0.0.1"), (socket.AF_INET6, "::1")])
def test_peer_uid_is_known_only_while_the_peer_is_connected(family, host):
    try:
        listener = socket.create_server((host, 0), family=family)
    except OSError:
        pytest.skip(f"{host} is not configured")
    local = listener.getsockname()[:2]
    with listener:
        with socket.create_connection(local) as connection:
            peer = connection.getsockname()[:2]
            assert get_tcp_peer_uid(peer, local) == os.getuid()
        assert get_tcp_peer_uid(peer, local) is None
        assert get_tcp_peer_uid(local, (host, 1)) is None  # the kernel finds the listener


def test_unknown_users_share_no_prefix():
    assert identify_http_user(None, []).cache_salt != identify_http_user(None, []).cache_salt
