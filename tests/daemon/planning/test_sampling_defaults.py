"""Omitted sampling parameters come from the daemon's config, then from generation_config.json."""

import json
import shutil

import pytest

from specd import SettingError
from specd.api.request import parse_generate_request
from specd.config.settings import ModelSettings, ServeSettings
from specd.daemon.engine.input_processor import tokenize_request
from specd.daemon.planning.plan import create_plan
from tests.support.models import edit_json
from tests.support.serving import ANY_PORT, send_http_request, start_daemon

GENERATION_CONFIG = {"temperature": 0.6, "top_k": 20, "top_p": 0.95, "repetition_penalty": 1.1, "min_p": "high"}
PARAMETER_NAMES = ("temperature", "top_k", "top_p", "repetition_penalty")


@pytest.fixture(scope="module")
def model_directory(tiny_model, tmp_path_factory):
    directory = shutil.copytree(tiny_model, tmp_path_factory.mktemp("defaults") / "model")
    edit_json(directory / "generation_config.json", **GENERATION_CONFIG)
    return str(directory)


@pytest.mark.parametrize(
    ("fields", "config", "greedy_only", "expected"),
    [
        ({}, {"top_k": 5}, False, (0, 0, 1, 1)),
        ({"sample": True, "temperature": 0}, {}, False, (0, 0, 1, 1)),
        ({"sample": True}, {}, False, (0.6, 20, 0.95, 1.1)),
        ({"temperature": 2}, {"top_k": 5, "temperature": 0.1}, False, (2, 5, 0.95, 1.1)),
        ({"sample": True, "top_k": 0, "top_p": 1}, {"repetition_penalty": 1}, False, (0.6, 0, 1, 1)),
        ({"sample": True}, {"temperature": 0}, False, (0, 0, 1, 1)),
        ({"sample": True}, {}, True, (0, 0, 1, 1)),
    ],
)
def test_request_overrides_config_which_overrides_checkpoint(model_directory, fields, config, greedy_only, expected):
    plan = create_plan(ModelSettings(target=model_directory, backend="cpu", greedy_only=greedy_only))
    settings = ServeSettings.parse({"sampling_defaults": config})
    request = parse_generate_request({"prompt": [5], **fields})
    sampling_params = tokenize_request(request, plan, settings).sampling_params
    assert tuple(getattr(sampling_params, name) for name in PARAMETER_NAMES) == expected


@pytest.mark.parametrize(
    ("defaults", "expected_text"), [({"topk": 1}, "Did you mean top_k"), ({"top_p": 2}, "from 0 to 1")]
)
def test_invalid_sampling_defaults_are_rejected(defaults, expected_text):
    with pytest.raises(SettingError, match=expected_text):
        ServeSettings.parse({"sampling_defaults": defaults})


def test_http_and_socket_use_the_logged_defaults(model_directory):
    options = ["--draft", "none", "--http", ANY_PORT, "--sampling-defaults", '{"top_k": 3}']
    with start_daemon("--target", model_directory, *options) as daemon:
        fields = {"prompt": [5, 6], "max_tokens": 30, "seed": 1}
        explicit_parameters = {"temperature": 0.6, "top_k": 3, "top_p": 0.95, "repetition_penalty": 1.1}
        expected = daemon.client.generate(**fields, **explicit_parameters).token_ids

        _, response_text = send_http_request(f"{daemon.url}/v1/completions", fields | {"return_token_ids": True})

        assert json.loads(response_text)["choices"][0]["token_ids"] == expected
        assert daemon.client.generate(**fields, sample=True).token_ids == expected
        assert daemon.client.generate(**fields, sample=True, top_k=0).token_ids != expected
        greedy_token_ids = daemon.client.generate(**fields, temperature=0).token_ids
        assert daemon.client.generate(**fields).token_ids == greedy_token_ids
        assert greedy_token_ids != expected
        log = daemon.read_log()
        assert "Sampling defaults: temperature 0.6, top_k 3, top_p 0.95, repetition_penalty 1.1" in log
        assert "min_p in generation_config.json is 'high'" in log
