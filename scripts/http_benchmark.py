"""Time HTTP against the socket, predicted outputs, and structured output. Run nothing else meanwhile.

PROMPTS is a JSON Lines file whose objects have a `prompt`. The benchmark targets alternate, and each is timed with its
prompt in the prefix cache. Each has its own cache salt, so that lookup cannot find the output of another.
"""

import json
import random
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import click
import jsonschema

import specd
from specd.bench.openai_target import OpenAITarget
from specd.bench.prompts import BenchmarkPrompt
from specd.bench.runner import BenchmarkTarget, TimedRequest, create_cache_salt
from specd.bench.specd_target import SpecdTarget
from specd.cli.options import add_settings_options, load_daemon_settings
from specd.config.settings import ModelSettings
from specd.daemon.planning.plan import create_plan
from specd.daemon.text.tokenizer import Tokenizer

MEASUREMENTS = ("http", "prediction", "schema")
GREEDY = {"temperature": 0}
MAX_TOKENS = 128
MAX_SCHEMA_TOKENS = 400
PREDICTION_ERROR_RATE = 0.05


def make_object(**properties: Any) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def make_array(items: Any, length: int) -> dict[str, Any]:
    return {"type": "array", "items": items, "minItems": length, "maxItems": length}


STRING = {"type": "string"}
INTEGER = {"type": "integer"}
SCHEMAS_BY_PROMPT = {  # model-written
    "Invent a customer of a bookshop.": make_object(
        name=STRING,
        age=INTEGER,
        email=STRING,
        address=make_object(street=STRING, city=STRING, postal_code=STRING),
        genres=make_array(STRING, 3),
    ),
    "List four planets.": make_array(make_object(name=STRING, diameter_km=INTEGER, has_rings={"type": "boolean"}), 4),
    "Give a recipe for pancakes.": make_object(
        title=STRING, minutes=INTEGER, ingredients=make_array(STRING, 4), steps=make_array(STRING, 3)
    ),
    "Judge this review: The battery died after a week, but support sent a new one at once.": make_object(
        sentiment={"enum": ["positive", "mixed", "negative"]},
        summary=STRING,
        topics=make_array(STRING, 2),
        explanation=STRING,
    ),
    "Extract the order: Ana Ruiz bought 3 lamps at 25 euros and 2 chairs at 80, for Porto by Friday.": make_object(
        customer=STRING,
        items=make_array(make_object(product=STRING, quantity=INTEGER, unit_price=INTEGER), 2),
        city=STRING,
        deadline=STRING,
    ),
    "Write a bug report about a login page that times out.": make_object(
        title=STRING,
        severity={"enum": ["low", "medium", "high"]},
        steps_to_reproduce=make_array(STRING, 3),
        expected_result=STRING,
    ),
}


def compare_targets(
    measurement: str, cases: Sequence[tuple[str, Mapping[str, BenchmarkTarget]]], max_tokens: int
) -> dict[str, list[TimedRequest]]:
    """Time each case's prompt on each of its targets, print the totals, and return the requests by target name."""
    requests_by_target = defaultdict(list)
    cache_salts = defaultdict[str, str](create_cache_salt)
    for case_index, (text, targets) in enumerate(cases):
        prompt = BenchmarkPrompt("", [{"role": "user", "content": text}])
        for name in sorted(targets, reverse=case_index % 2 == 1):
            targets[name].prefill(prompt, cache_salts[name])
            requests_by_target[name].append(targets[name].generate(prompt, cache_salts[name], max_tokens))
    summaries = {name: summarize_requests(requests) for name, requests in requests_by_target.items()}
    print(json.dumps({"measure": measurement, **summaries}), flush=True)
    return requests_by_target


def summarize_requests(requests: Sequence[TimedRequest]) -> dict[str, float]:
    decode_seconds = sum(request.last_token_time - request.first_token_time for request in requests)
    return {
        "tokens_per_second": round(sum(request.num_decode_tokens for request in requests) / decode_seconds, 2),
        "tokens": sum(request.num_output_tokens for request in requests),
        "seconds": round(sum(request.last_token_time - request.send_time for request in requests), 1),
    }


def assert_same_texts(requests_by_target: Mapping[str, Sequence[TimedRequest]]) -> None:
    first_requests, second_requests = requests_by_target.values()
    assert [request.text for request in first_requests] == [request.text for request in second_requests]


def measure_http(client: specd.Client, url: str, prompts: Sequence[str]) -> None:
    targets: dict[str, BenchmarkTarget] = {
        "socket": SpecdTarget(client, GREEDY),
        "http": OpenAITarget(url, None, GREEDY),
    }
    assert_same_texts(compare_targets("http", [(prompt, targets) for prompt in prompts], MAX_TOKENS))


def measure_prediction(client: specd.Client, url: str, prompts: Sequence[str], tokenizer: Tokenizer) -> None:
    """Time each prompt with its own output as the prediction, in which random tokens are replaced by others of it."""
    rng = random.Random(0)
    cases = []
    for prompt in prompts:
        token_ids = client.generate(prompt, max_tokens=MAX_TOKENS).token_ids
        for index in rng.sample(range(len(token_ids)), round(PREDICTION_ERROR_RATE * len(token_ids))):
            token_ids[index] = rng.choice([token_id for token_id in token_ids if token_id != token_ids[index]])
        content = b"".join(tokenizer.get_token_bytes(token_id, starts_text=False) for token_id in token_ids)
        prediction = {"type": "content", "content": content.decode(errors="replace")}
        targets = {
            "plain": OpenAITarget(url, None, GREEDY | {"speculation": False}),
            "predicted": OpenAITarget(url, None, GREEDY | {"prediction": prediction}),
        }
        cases.append((prompt, targets))
    assert_same_texts(compare_targets("prediction", cases, MAX_TOKENS))


def measure_structured_output(urls_by_name: Mapping[str, str]) -> None:
    cases = []
    for prompt, schema in SCHEMAS_BY_PROMPT.items():
        response_format = {"type": "json_schema", "json_schema": {"name": "output", "schema": schema}}
        fields = GREEDY | {"response_format": response_format}
        targets = {name: OpenAITarget(url, None, fields) for name, url in urls_by_name.items()}
        cases.append((f"{prompt} Answer in JSON.", targets))
    requests = compare_targets("schema", cases, MAX_SCHEMA_TOKENS)["specd"]
    for request, schema in zip(requests, SCHEMAS_BY_PROMPT.values(), strict=True):
        jsonschema.validate(json.loads(request.text), schema)


@add_settings_options(ModelSettings)
@click.command(help=__doc__)
@click.argument("prompts_path", metavar="PROMPTS", type=click.Path(exists=True, path_type=Path))
@click.option("--against", "against_url", metavar="URL", help="Another server, to compare structured output with.")
@click.option("--only", "selected", type=click.Choice(MEASUREMENTS), multiple=True, default=MEASUREMENTS)
def main(prompts_path: Path, against_url: str | None, selected: tuple[str, ...], **values: Any) -> None:
    settings = load_daemon_settings(values, ModelSettings)
    prompts = list(dict.fromkeys(json.loads(line)["prompt"] for line in prompts_path.read_text().splitlines()))
    with specd.launch(**settings, http="127.0.0.1:0") as client:
        url = client.status()["urls"]["http"]
        client.generate("Tell me a story.", max_tokens=MAX_TOKENS)  # warms up the cost model
        if "http" in selected:
            measure_http(client, url, prompts)
        if "prediction" in selected:
            measure_prediction(client, url, prompts, create_plan(ModelSettings.parse(settings)).tokenizer)
        if "schema" in selected:
            urls_by_name = {"specd": url}
            if against_url:
                urls_by_name["against"] = against_url
            measure_structured_output(urls_by_name)


if __name__ == "__main__":
    main()
