"""SIGHUP reloads, drains, and worker restarts that find other weights."""

import json
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

import specd
from tests.daemon.hooks import STALL_POSITION, ProcessHooks
from tests.support.models import edit_json
from tests.support.serving import ANY_PORT, send_http_request, start_daemon

PROMPT = [5, 6, 7]
MAX_TOKENS = STALL_POSITION + 20

# Makes the target fail to load any model whose directory is named "unloadable".
LOAD_FAILURE_HOOK = """
if "specd.target_proc" in sys.orig_argv:
    def load_or_fail(self, spec, *arguments, original=CpuBackend.__init__):
        if spec.path.endswith("unloadable"):
            raise MemoryError
        original(self, spec, *arguments)
    CpuBackend.__init__ = load_or_fail
"""


class ReloadableDaemon:
    def __init__(self, directory):
        self.directory = directory
        self.hooks = ProcessHooks(directory)
        self.config_path = directory / "config.toml"
        self.keys_path = directory / "keys"
        self.model_directory = directory / "model"
        self.process = None

    def write_config(self, **settings):
        values = {"target": str(self.model_directory), "draft": "none", "api_key_file": str(self.keys_path)} | settings
        self.config_path.write_text("".join(f"{name} = {json.dumps(value)}\n" for name, value in values.items()))

    def reload_config(self):
        """Send SIGHUP, and return the reload's error."""
        count = self.process.client.status()["reloads"]["count"]
        self.process.command.send_signal(signal.SIGHUP)
        return self.process.wait_until(lambda status: status["reloads"]["count"] > count)["reloads"]["error"]

    def generate(self):
        return self.process.client.generate(PROMPT, max_tokens=MAX_TOKENS)

    def post_completion(self, key="first", **fields):
        body = {"prompt": PROMPT, "max_tokens": MAX_TOKENS, "temperature": 0, "return_token_ids": True} | fields
        status, text = send_http_request(f"{self.process.url}/v1/completions", body, Authorization=f"Bearer {key}")
        return status, json.loads(text)

    @contextmanager
    def stall_stream(self):
        """Yield a stream that has output, and that cannot finish before the block ends."""
        with self.hooks.stall_target():
            stream = self.process.client.stream(PROMPT, max_tokens=MAX_TOKENS)
            next(stream)
            yield stream


def wait_for_result(stream):
    list(stream)
    return stream.result


@pytest.fixture(scope="module")
def reloadable(tiny_model, tmp_path_factory):
    """The tests share one daemon, in this order, and the last one stops it."""
    daemon = ReloadableDaemon(tmp_path_factory.mktemp("reload"))
    shutil.copytree(tiny_model, daemon.model_directory)
    daemon.hooks.add_source(LOAD_FAILURE_HOOK)
    daemon.hooks.limit_backoff(0)
    daemon.keys_path.write_text("first\nsecond\n")
    daemon.write_config()
    with start_daemon("--config", daemon.config_path, "--http", ANY_PORT, env=daemon.hooks.env) as daemon.process:
        yield daemon


def test_reload_applies_keys_and_settings_without_replacing_workers(reloadable):
    pid = reloadable.process.get_worker("target").pid
    assert reloadable.post_completion("first", max_tokens=1)[1]["model"] == "model"
    reloadable.keys_path.write_text("third\nfirst\n")
    reloadable.write_config(served_model_name="renamed", max_queue=7, allow_origin=["https://app.example"])

    with reloadable.stall_stream() as stream:
        assert reloadable.reload_config() is None
        assert reloadable.post_completion("second")[0] == 401

    assert wait_for_result(stream).token_ids == reloadable.generate().token_ids
    responses = [reloadable.post_completion(key, max_tokens=1)[1] for key in ("third", "first")]
    assert [response["usage"]["prompt_tokens_details"]["cached_tokens"] for response in responses] == [0, 2]
    assert responses[0]["model"] == "renamed"
    url = reloadable.process.url
    headers = {"Authorization": "Bearer first", "Origin": "https://app.example"}
    assert send_http_request(f"{url}/v1/models/renamed", **headers)[0] == 200
    assert 'model_name="renamed"' in send_http_request(f"{url}/metrics", **headers)[1]
    status = reloadable.process.client.status()
    assert (status["queue"]["limit"], status["workers"]["target"]["pid"]) == (7, pid)


@pytest.mark.parametrize(
    ("settings", "expected_error"),
    [
        ({"max_contxt": 5}, "Did you mean max_context"),
        ({"api_key_file": "/dev/null"}, "contains no key"),
        ({"metrics": ANY_PORT}, "metrics has changed, which needs a restart"),
        ({"target": "/dev/null/missing"}, "The old model stays loaded"),
    ],
)
def test_invalid_config_is_logged_and_old_one_stays(reloadable, settings, expected_error):
    pid = reloadable.process.get_worker("target").pid
    reloadable.write_config(**settings)

    assert expected_error in reloadable.reload_config()
    assert expected_error in reloadable.process.read_log()
    assert (reloadable.post_completion("first")[0], reloadable.post_completion("second")[0]) == (200, 401)
    assert reloadable.process.get_worker("target").pid == pid


def test_old_model_is_loaded_again_if_new_one_fails(reloadable, tiny_model):
    expected = reloadable.generate()
    unloadable_model = shutil.copytree(tiny_model, reloadable.directory / "unloadable")
    reloadable.write_config(target=str(unloadable_model), served_model_name="never")

    assert "The old model was loaded again" in reloadable.reload_config()
    response = reloadable.post_completion()[1]
    assert response["choices"][0]["token_ids"] == expected.token_ids
    assert response["model"] != "never"
    assert response["system_fingerprint"] == expected.system_fingerprint


def test_running_request_finishes_on_old_model_and_new_one_waits(reloadable, unrelated_model):
    expected = reloadable.generate()
    reloadable.write_config(target=str(unrelated_model), served_model_name="other")

    with ThreadPoolExecutor() as pool, reloadable.stall_stream() as stream:
        reloadable.process.command.send_signal(signal.SIGHUP)
        reloadable.process.wait_until(lambda status: status["state"] == "loading")
        waiting_future = pool.submit(reloadable.post_completion)
        reloadable.process.wait_until(lambda status: status["queue"]["waiting"] == 1)

    old_result = wait_for_result(stream)
    _, response = waiting_future.result()
    assert (old_result.token_ids, old_result.system_fingerprint) == (expected.token_ids, expected.system_fingerprint)
    assert response["choices"][0]["token_ids"] == reloadable.generate().token_ids != expected.token_ids
    assert response["model"] == "other"
    assert response["system_fingerprint"] != expected.system_fingerprint
    reloadable.write_config()
    assert reloadable.reload_config() is None


def test_newer_reload_supersedes_one_that_waits(reloadable, unrelated_model):
    expected = reloadable.generate()
    pid = reloadable.process.get_worker("target").pid
    reloadable.write_config(target=str(unrelated_model))

    with ThreadPoolExecutor() as pool, reloadable.stall_stream():
        reloadable.process.command.send_signal(signal.SIGHUP)
        reloadable.process.wait_until(lambda status: status["state"] == "loading")
        waiting_future = pool.submit(reloadable.generate)
        reloadable.process.wait_until(lambda status: status["queue"]["waiting"] == 1)
        reloadable.write_config()
        assert reloadable.reload_config() is None

    assert (waiting_future.result().token_ids, reloadable.process.get_worker("target").pid) == (expected.token_ids, pid)


@pytest.mark.parametrize("file", ["model.safetensors", "tokenizer.json"])
def test_reload_with_damaged_file_keeps_the_loaded_model(reloadable, file):
    path = reloadable.model_directory / file
    expected = reloadable.generate()
    content = path.read_bytes()
    path.write_bytes(content[: len(content) // 2])

    assert "The old model stays loaded" in reloadable.reload_config()
    assert reloadable.generate().token_ids == expected.token_ids
    if file == "tokenizer.json":  # a restarted worker uses the daemon's snapshot of this file
        reloadable.process.get_worker("target").kill()
        assert reloadable.process.client.generate(PROMPT, json_schema={"const": 1}).text == "1"
    path.write_bytes(content)
    assert reloadable.reload_config() is None


def test_edited_template_takes_effect_only_at_reload(reloadable):
    edit_json(reloadable.model_directory / "tokenizer_config.json", chat_template="{{ messages[0].content }}")
    old_count = reloadable.process.client.generate("the", max_tokens=1).prompt_tokens

    assert reloadable.reload_config() is None
    assert reloadable.process.client.generate("the", max_tokens=1).prompt_tokens == 1 < old_count


def test_restart_resumes_output_if_weights_were_only_touched(reloadable):
    expected = reloadable.generate()

    with reloadable.stall_stream() as stream:
        (reloadable.model_directory / "model.safetensors").touch()
        reloadable.process.get_worker("target").kill()

    assert wait_for_result(stream).token_ids == expected.token_ids


def test_restart_on_other_weights_fails_started_requests_and_serves_the_rest(reloadable, unrelated_model):
    old_result = reloadable.generate()

    with reloadable.stall_stream() as stream:
        for file in ("model.safetensors", "config.json"):
            shutil.copyfile(unrelated_model / file, reloadable.model_directory / file)
        reloadable.process.get_worker("target").kill()
        reloadable.process.wait_until(lambda status: status["queue"]["running"] == 0)
    new_result = reloadable.generate()

    with pytest.raises(specd.WorkerError, match=r"weights.* have changed"):
        list(stream)
    assert new_result.token_ids != old_result.token_ids
    assert new_result.system_fingerprint != old_result.system_fingerprint


def test_target_that_dies_during_drain_is_replaced(reloadable):
    expected = reloadable.generate()

    with reloadable.stall_stream() as stream:
        reloadable.process.command.terminate()
        reloadable.process.wait_until(lambda status: status["state"] == "draining")
        reloadable.process.get_worker("target").kill()

    assert wait_for_result(stream).token_ids == expected.token_ids
    assert reloadable.process.command.wait() == 0
    assert "Traceback" not in reloadable.process.read_log()
