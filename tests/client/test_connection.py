"""The client's connection to the socket, and its decoding of responses."""

import socket
import tempfile
from pathlib import Path

import msgpack
import pytest

import specd
from tests.support.serving import start_daemon

CHUNK = {"type": "chunk", "text": "a", "token_ids": [1], "pieces": [], "logprobs": None, "finish_reason": "stop"}


@pytest.fixture
def socket_path():
    with tempfile.TemporaryDirectory() as directory:  # pytest's temporary paths are too long for a Unix socket
        yield Path(directory, "socket")


def stream_from_mock_daemon(socket_path, *responses):
    """Return a stream on which `responses` have arrived."""
    with socket.create_server(str(socket_path), family=socket.AF_UNIX) as listener:
        stream = specd.Client(socket_path).stream("Hi")
        connection, _ = listener.accept()
        with connection:
            connection.recv(4096)
            connection.sendall(b"".join(map(msgpack.packb, responses)))
    return stream


def test_client_names_the_missing_socket_and_survives_a_daemon_restart(tiny_model, socket_path):
    client = specd.Client(socket_path)
    with pytest.raises(specd.ConnectError, match=f"on {socket_path}. Start one with: specd serve"):
        client.status()
    texts = set()
    for _ in range(2):  # the first daemon is killed, and leaves a stale socket
        with start_daemon("--target", tiny_model, "--draft", "none", socket_path=socket_path):
            texts.add(client.generate("fox", max_tokens=9).text)
    assert len(texts) == 1


def test_client_ignores_unknown_response_fields(socket_path):
    unknown = {"added_later": 1}
    logprob = {"token_id": 1, "text": "a", "logprob": -1.0, "top": []}
    result = {"type": "result", "model": "m", "text": "a", "token_ids": [1], "finish_reason": "stop"}
    result |= {"prompt_tokens": 3, "seed": 2**64 - 1, "stats": {"rounds": 1} | unknown} | unknown
    stream = stream_from_mock_daemon(socket_path, CHUNK | {"logprobs": [logprob | unknown]} | unknown, result)
    assert list(stream) == [specd.Chunk("a", [1], [], [specd.Logprob(1, "a", -1.0)], "stop")]
    assert stream.result == specd.Result("m", "a", [1], "stop", 3, 2**64 - 1, specd.Stats(rounds=1))


@pytest.mark.parametrize("response", [{"type": "chunk"}, {"type": "other"}, CHUNK | {"token_ids": "1"}])
def test_malformed_response_raises_protocol_error(socket_path, response):
    with pytest.raises(specd.ProtocolError, match="does not respond as a specd daemon"):
        next(stream_from_mock_daemon(socket_path, response))
