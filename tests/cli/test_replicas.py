"""`specd replicas` and `specd.replicas:build`, on a real local Ray cluster."""

import select
import socket
from pathlib import Path

import openai
import pytest

from specd.checkpoint.resolver import resolve_checkpoint
from tests.support.command import TIMEOUT_SECONDS, run_command, start_command, wait_until
from tests.support.models import SMOLLM_135M
from tests.support.serving import send_http_request

CHAT_REQUEST = {
    "model": "any",
    "messages": [{"role": "user", "content": "Why is the sky blue?"}],
    "temperature": 0,
    "max_tokens": 30,
}


@pytest.fixture
def proxy():
    """A listener to use as the HTTP proxy, so that it receives any outbound request of the cluster."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield listener


def test_replicas_require_an_http_address():
    completed = run_command("replicas", 2)
    assert completed.returncode == 2
    assert "--http" in completed.stderr


@pytest.mark.ray
def test_replicas_stream_survive_a_killed_replica_and_drain(tmp_path, proxy):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    client = openai.OpenAI(base_url=f"http://{address}/v1", api_key="secret", timeout=TIMEOUT_SECONDS)
    log_path = tmp_path / "log"
    env = {"SPECD_API_KEY": "secret", "SPT_NOENV": 1, "HF_HUB_OFFLINE": 1, "no_proxy": "127.0.0.1,localhost"}
    env |= dict.fromkeys(("http_proxy", "https_proxy"), f"http://127.0.0.1:{proxy.getsockname()[1]}")
    resolve_checkpoint(SMOLLM_135M).download()

    def stream_text_deltas():
        chunks = client.chat.completions.create(stream=True, **CHAT_REQUEST)
        return [chunk.choices[0].delta.content or "" for chunk in chunks]

    arguments = [2, "--cpus", 1, "--http", address, "--target", SMOLLM_135M]
    with (
        log_path.open("w") as log_file,
        start_command("replicas", *arguments, env=env, stdout=log_file, stderr=log_file) as command,
    ):
        wait_until(lambda: command.poll() is not None or "Ready on" in log_path.read_text())
        assert command.poll() is None, log_path.read_text()
        first_target, second_target = command.find_processes("specd.target_proc")
        deltas = stream_text_deltas()
        assert len(deltas) > 5
        assert send_http_request(f"http://{address}/v1/models")[0] == 401

        first_target.parent().kill()
        wait_until(lambda: first_target not in command.find_processes())
        assert ["".join(stream_text_deltas()) for _ in range(4)] == ["".join(deltas)] * 4
        wait_until(lambda: len(command.find_processes("specd.target_proc")) == 2)
        assert second_target in command.find_processes()

        long_request = CHAT_REQUEST | {"max_tokens": 1000}
        long_stream = client.chat.completions.create(stream=True, **long_request, extra_body={"ignore_eos": True})
        next(long_stream)
        command.terminate()
        assert list(long_stream)[-1].choices[0].finish_reason == "length"
        command.wait()
        wait_until(lambda: not command.find_processes())
    assert not select.select([proxy], [], [], 0)[0]


@pytest.mark.ray
def test_inf2_serve_config_is_valid_for_ray_and_specd():
    import yaml
    from ray.serve.schema import ServeDeploySchema

    from specd.replicas import build

    config_path = Path(__file__).parents[2] / "docs/inf2-serve.yaml"
    config = ServeDeploySchema(**yaml.safe_load(config_path.read_text()))
    (application,) = config.applications
    assert application.import_path == f"{build.__module__}:{build.__name__}"
    assert build(application.args)._bound_deployment.name == application.deployments[0].name
