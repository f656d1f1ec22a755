"""Time a two-token HTTP request beside heavy requests, and one client's throughput. Run nothing else meanwhile."""

import http.client
import json
import random
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from statistics import median
from typing import Any
from urllib.parse import urlsplit

import click

import specd

Body = dict[str, Any]

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
HEAVY_KEY = "heavy"
OTHER_KEY = "other"
JSON_OBJECT = {"response_format": {"type": "json_object"}}


def create_prompt(token_count: int) -> list[int]:
    return random.choices(range(100, 20_000), k=token_count)


def create_choices_body(choice_count: int) -> Body:
    return {"prompt": create_prompt(20), "n": choice_count, "max_tokens": 500, "ignore_eos": True}


def create_schema_body() -> Body:
    properties = {f"field_{random.getrandbits(32)}": {"type": "string", "maxLength": 50} for _ in range(3000)}
    return {"prompt": "Hi", "json_schema": {"type": "object", "properties": properties, "required": list(properties)}}


# By name: the heavy bodies, the small request's extra fields, and how long after them it may be sent, in seconds.
LOADS: dict[str, tuple[Callable[[], list[Body]], Body, float]] = {
    "nothing": (list, {}, 0),
    "n=128": (lambda: [create_choices_body(128)], {}, 3),
    "a prompt of 8,000 tokens": (lambda: [{"prompt": create_prompt(8000)}], {}, 20),
    "a full queue": (lambda: [create_choices_body(count) for count in (128, 128, 16)], {}, 3),
    "12 schemas of 3,000 properties": (lambda: [create_schema_body() for _ in range(12)], JSON_OBJECT, 8),
}
THROUGHPUT_LOADS: dict[str, Callable[[], Body]] = {
    "one output of 300 tokens": lambda: {"prompt": create_prompt(20), "max_tokens": 300},
    "n=64": lambda: {"prompt": create_prompt(200), "n": 64, "max_tokens": 16},
    "32 prompts of mixed lengths": lambda: {"prompt": [create_prompt(10 + 13 * i % 200) for i in range(32)]},
    "one prompt of 2,000 tokens": lambda: {"prompt": create_prompt(2000), "max_tokens": 1},
}


def send_request(address: str, key: str, body: Body) -> http.client.HTTPConnection:
    connection = http.client.HTTPConnection(address, timeout=60)
    connection.request("POST", "/v1/completions", json.dumps(body), {"Authorization": f"Bearer {key}"})
    return connection


def time_request(address: str, key: str, body: Body) -> float:
    start_time = time.monotonic()
    with closing(send_request(address, key, body)) as connection:
        response = connection.getresponse()
        text = response.read().decode()
    if response.status != 200:
        raise click.ClickException(f"The request got the status {response.status}: {text}")
    return time.monotonic() - start_time


def measure_latencies(address: str, key: str, bodies: Sequence[Body], fields: Body, span_seconds: float) -> list[float]:
    """Return the latencies of small requests that are sent one after another while `bodies` are being served."""
    with ExitStack() as stack:
        for body in bodies:
            stack.callback(send_request(address, HEAVY_KEY, body).close)
        deadline = time.monotonic() + span_seconds
        latencies: list[float] = []
        while len(latencies) < 3 or time.monotonic() < deadline:
            time.sleep(0.5)
            latencies.append(time_request(address, key, {"prompt": create_prompt(30), "max_tokens": 2} | fields))
    return latencies


@click.command(help=__doc__)
@click.option("--target", default=MODEL, show_default=True)
@click.option("--draft", default=MODEL, show_default=True)
@click.option("--only", default="", help="Run only the rows whose names contain this.")
def main(target: str, draft: str, only: str) -> None:
    random.seed(0)
    with ExitStack() as stack:
        keys_path = Path(stack.enter_context(tempfile.TemporaryDirectory()), "keys")
        keys_path.write_text(f"{HEAVY_KEY}\n{OTHER_KEY}\n")
        client = stack.enter_context(
            specd.launch(target=target, draft=draft, http="127.0.0.1:0", api_key_file=keys_path)
        )
        address = urlsplit(client.status()["urls"]["http"]).netloc
        for name, (create_bodies, fields, span_seconds) in LOADS.items():
            if only not in f"beside {name}":
                continue
            for key in (OTHER_KEY, HEAVY_KEY):
                latencies = measure_latencies(address, key, create_bodies(), fields, span_seconds)
                seconds = {"median": round(median(latencies), 2), "max": round(max(latencies), 2)}
                print(json.dumps({"beside": name, "same_key": key == HEAVY_KEY, **seconds}), flush=True)
        for name, create_body in THROUGHPUT_LOADS.items():
            if only in f"alone {name}":
                fields = {"seed": 0, "ignore_eos": True}
                durations = [time_request(address, HEAVY_KEY, create_body() | fields) for _ in range(3)]
                print(json.dumps({"alone": name, "median": round(median(durations), 3)}), flush=True)


if __name__ == "__main__":
    main()
