"""Time large requests, and their effect on a concurrent stream. Run nothing else meanwhile.

For each request, it prints the duration, the growth of the processes' peak memory, and the stream's longest pause.
"""

import http.client
import json
import random
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import click
import msgpack

import specd

Fields = dict[str, Any]

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WORDS = ("fox", "river", "seven", "quietly", "under", "green", "machine", "sings", "and", "the", "of", "winter")


def make_text(word_count: int) -> str:
    return " ".join(random.choices(WORDS, k=word_count))


def make_schema(property_count: int) -> dict[str, Any]:
    names = [f"{make_text(1)}_{index}" for index in range(property_count)]
    return {"type": "object", "properties": {name: {"type": "string", "maxLength": 50} for name in names}}


# By unit: a typical size, and a function from the size to the request. Each is also sent at ten times that size.
SCALED_REQUESTS: dict[str, tuple[int, Callable[[int], Fields]]] = {
    "prompt words": (700, lambda size: {"prompt": make_text(size)}),
    "messages": (100, lambda size: {"messages": [{"role": "user", "content": make_text(1)} for _ in range(size)]}),
    "reference words": (6000, lambda size: {"prompt": "Hi", "reference": [make_text(size)]}),
    "schema properties": (40, lambda size: {"prompt": "Hi", "json_schema": make_schema(size)}),
    "stop strings": (6, lambda size: {"prompt": "Hi", "stop": [make_text(100) for _ in range(size)]}),
    "output tokens": (200, lambda size: {"prompt": "Hi", "max_tokens": size, "ignore_eos": True, "temperature": 1}),
}
EXTREME_REQUESTS: dict[str, Callable[[], Fields]] = {
    "a prompt of 600,000 digits": lambda: {"prompt": "1" * 600_000},
    "a prompt of 8 MB": lambda: {"prompt": "a b " * 2_000_000},
    "a message of 9 MB": lambda: {"prompt": "a" * 9_000_000},
    "references of 500,000 emoji": lambda: {"prompt": "Hi", "reference": ["🦊" * 500_000]},
    "2 million token ids": lambda: {"prompt": [7] * 2_000_000},
    "2 million empty lists": lambda: {"prompt": [[]] * 2_000_000},
    "8 million empty maps": lambda: {"prompt": [{}] * 8_000_000},
    "a schema that is slow to compile": lambda: {"prompt": "Hi", "json_schema": make_schema(3000)},
    "a schema with an ambiguous pattern": lambda: {
        "prompt": "Hi",
        "json_schema": {"type": "string", "pattern": "^.*[a-m ].{30}~$"},
    },
}


def send_socket_request(socket_path: Path, data: bytes) -> str:
    """Return the error message of the reply, or "ok"."""
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(str(socket_path))
        with suppress(OSError):  # the daemon replies and closes before an oversized message is complete
            connection.sendall(data)
        reply = next(msgpack.Unpacker(connection.makefile("rb", buffering=0)))
        return str(reply.get("message", "ok"))


def send_http_request(address: str, body: bytes) -> str:
    """Return the error message of the response, or "ok"."""
    with closing(http.client.HTTPConnection(address)) as connection:
        connection.request("POST", "/v1/completions", body)
        return str(json.load(connection.getresponse()).get("error", {}).get("message", "ok"))


def iterate_request_fields() -> Iterator[tuple[str, Fields]]:
    yield "the first schema", {"prompt": "Hi", "json_schema": make_schema(1)}  # makes the workers load the tokenizer
    for unit, (typical_size, make_fields) in SCALED_REQUESTS.items():
        for size in (typical_size, 10 * typical_size):
            yield f"{size:,} {unit}", make_fields(size)
    for name, make_extreme_fields in EXTREME_REQUESTS.items():
        yield name, make_extreme_fields()


def iterate_requests(client: specd.Client) -> Iterator[tuple[str, Callable[[], str]]]:
    """Yield each request's name and a function that sends it. It is already encoded, so that is not timed."""
    address = urlsplit(client.status()["urls"]["http"]).netloc
    for name, fields in iterate_request_fields():
        fields = {"max_tokens": 16, "cache_salt": name} | fields  # lookup must not find an earlier output for "Hi"
        message = msgpack.packb({"version": 1, "type": "generate", **fields})
        yield name, partial(send_socket_request, client.socket, message)
        if name.startswith(("a prompt", "a message", "2 million")):
            body = json.dumps(fields, separators=(",", ":")).encode()
            yield f"{name}, HTTP", partial(send_http_request, address, body)
    for choice_count in (12, 120):
        body = json.dumps({"prompt": make_text(20), "n": choice_count}).encode()
        yield f"{choice_count} choices, HTTP", partial(send_http_request, address, body)


def read_total_megabytes(pids: Sequence[int], field: str) -> int:
    """Return the sum of a memory field of /proc/PID/status over `pids`."""
    lines = (line for pid in pids for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    return sum(int(line.split()[1]) for line in lines if line.startswith(field)) // 1000


def measure_request(client: specd.Client, send_request: Callable[[], str]) -> dict[str, Any]:
    def send_timed_request() -> tuple[str, float]:
        reply = send_request()
        return reply, time.monotonic()

    status = client.status()
    pids = [status["pid"], *(worker["pid"] for worker in status["workers"].values())]
    with client.stream("Hi", ignore_eos=True, temperature=1) as stream, ThreadPoolExecutor(1) as executor:
        next(stream)
        for pid in pids:
            Path(f"/proc/{pid}/clear_refs").write_text("5")  # resets VmHWM
        initial_megabytes = read_total_megabytes(pids, "VmRSS")
        start_time = time.monotonic()
        future = executor.submit(send_timed_request)
        last_chunk_time = start_time
        max_pause_seconds = 0.0
        while not future.done() or last_chunk_time < future.result()[1] + 0.1:
            next(stream)
            now = time.monotonic()
            max_pause_seconds = max(max_pause_seconds, now - last_chunk_time)
            last_chunk_time = now
    reply, end_time = future.result()
    return {
        "seconds": round(end_time - start_time, 2),
        "megabytes": read_total_megabytes(pids, "VmHWM") - initial_megabytes,
        "pause": round(max_pause_seconds, 2),
        "reply": reply[:70],
    }


@click.command(help=__doc__)
@click.option("--target", default=MODEL, show_default=True)
@click.option("--draft", default=MODEL, show_default=True)
@click.option("--only", "name_filter", default="", help="Send only the requests whose names contain this.")
def main(target: str, draft: str, name_filter: str) -> None:
    random.seed(0)
    with specd.launch(target=target, draft=draft, http="127.0.0.1:0") as client:
        client.generate("Hi", max_tokens=50)  # warm-up
        for name, send_request in iterate_requests(client):
            if name_filter in name:
                print(json.dumps({"request": name, **measure_request(client, send_request)}), flush=True)


if __name__ == "__main__":
    main()
