"""`specd bench`."""

import json
import re
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from xml.etree import ElementTree

import pytest

from specd.bench.openai_target import OpenAITarget
from specd.bench.prompts import get_builtin_prompts
from tests.cli.in_process import invoke_failing_command
from tests.support.command import get_error_line, run_command
from tests.support.forced_drafting import FORCED_DRAFTING_ENV

JSON_LINES = '{"category": "a$b$", "prompt": "the fox", "id": 1}\r\n\r\n{"category": "b", "prompt": "the dog"}\r\n'
API_KEY = "k"
EXTERNAL_MODEL = "external-model"


class MockCompletionsHandler(BaseHTTPRequestHandler):
    """Streams nine tokens in five chunks. Like OpenAI's API, it rejects `cache_salt`."""

    def do_GET(self):
        self.start_response(json.dumps({"data": [{"id": EXTERNAL_MODEL}]}))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        is_authorized = self.headers["Authorization"] == f"Bearer {API_KEY}"
        if not (is_authorized and self.path == "/v1/chat/completions" and body["model"] == EXTERNAL_MODEL):
            self.send_error(401)
            return
        if "cache_salt" in body:
            self.send_error(400)
            return
        self.start_response(": a comment\n\n")
        events = [{"choices": [{"delta": {"content": "x"}}]}] * 5 + [{"choices": [], "usage": {"completion_tokens": 9}}]
        for data in [*map(json.dumps, events), "[DONE]"]:
            self.wfile.write(f"data: {data}\n\n".encode())
            time.sleep(0.002)

    def start_response(self, text):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *args):
        pass


@pytest.fixture
def external_url():
    with ThreadingHTTPServer(("127.0.0.1", 0), MockCompletionsHandler) as server:
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_report_and_plot_cover_each_category_and_external_server(daemon, external_url, tmp_path):
    prompt_path = tmp_path / "prompts"
    prompt_path.write_text("\ufeff" + JSON_LINES, newline="")
    plot_path = tmp_path / "plot.svg"
    arguments = [prompt_path, "--socket", daemon.socket_path, "--max-tokens", 20, "--against", external_url]

    completed = run_command("bench", *arguments, "--json", "--plot", plot_path, env={"SPECD_AGAINST_KEY": API_KEY})

    report = json.loads(completed.stdout)
    assert list(report["categories"]) == ["a$b$", "b"]
    overall = report["overall"]
    assert overall["identical"] == {"plain": 2, "against": 0}
    assert overall["tokens_per_second"]["against"] > 0
    assert overall["tokens_a_round"] >= 1 + sum(overall["accepted_by_position"]) - 1e-9
    assert "rejects cache_salt" in completed.stderr
    by_depth = overall["drafts_by_depth"]
    assert by_depth[0]["acceptance_rate"] == by_depth[0]["accepted"] / by_depth[0]["attempts"] > 0
    accepted_count = sum(counts["accepted"] for counts in overall["drafts_by_proposer"].values())
    assert sum(counts["accepted"] for counts in by_depth) == accepted_count
    latencies = report["latency_seconds"]["speculative"]
    assert list(latencies) == ["request", "prompt_processing", "token_generation", "verification"]
    assert 0 < latencies["verification"]["p50"] < latencies["request"]["p100"]
    plot_labels = {text.strip() for text in ElementTree.parse(plot_path).getroot().itertext()}
    assert {"a$b$", EXTERNAL_MODEL, "overall"} <= plot_labels
    assert "SPECD_AGAINST_KEY" in get_error_line(*arguments, name="bench")


def test_openai_target_counts_tokens_rather_than_chunks(external_url, monkeypatch):
    monkeypatch.setenv("SPECD_AGAINST_KEY", API_KEY)
    target = OpenAITarget(external_url, model=None, request_fields={})
    request = target.generate(get_builtin_prompts()[0], "salt", max_tokens=9)
    assert (request.num_output_tokens, request.num_decode_tokens) == (9, 7)


def test_builtin_prompts_produce_table_and_trace_of_three_processes(tiny_model, tmp_path):
    trace_path = tmp_path / "trace"
    model_flags = ["--target", tiny_model, "--draft", tiny_model, "--draft-ahead", "on"]
    bench_flags = ["--max-tokens", 8, "--concurrency", 3, "--trace", trace_path]

    completed = run_command("bench", *model_flags, *bench_flags, env=FORCED_DRAFTING_ENV)

    assert completed.returncode == 0, completed.stderr
    assert "6 of 6" in completed.stdout
    assert "Drafting ahead" in completed.stdout
    assert re.search(r"^acceptance rate at depth +1 +2 .*\noverall +\d+%", completed.stdout, re.MULTILINE)
    assert re.search(r"^proposer +drafted .*\n\w+ +\d+", completed.stdout, re.MULTILINE)
    events = [event for event in json.loads(trace_path.read_text())["traceEvents"] if event["ph"] == "X"]
    assert {event["pid"] for event in events} == {1, 2, 3}
    assert all(event["dur"] >= 0 for event in events)


@pytest.mark.parametrize(
    ("content", "flags", "expected_error"),
    [
        (" \n", [], "contains no prompts"),
        (JSON_LINES + "{", [], "Line 4"),
        ('{"question": "x"}', [], "either prompt or messages"),
        ("hi", ["--plot", "x.bmp"], "must end in"),
        ("hi", ["--concurrency", 0], "--concurrency is 0"),
        ("hi", ["--against", "localhost:1"], "must start with http"),
    ],
    ids=["empty_file", "invalid_json", "no_prompt_field", "plot", "concurrency", "against"],
)
def test_invalid_input_is_rejected_before_model_loads(tmp_path, content, flags, expected_error):
    prompt_path = tmp_path / "prompts"
    prompt_path.write_text(content)
    assert expected_error in invoke_failing_command("bench", prompt_path, *flags)
