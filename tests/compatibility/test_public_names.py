"""Every name that the user docs show. Several are serialized from field names, so a rename can change them."""

import inspect
import json
import re

import pytest

import specd
from tests.support.command import run_command
from tests.support.serving import pack_generate_message, send_http_request

MODEL_SETTINGS = """target draft backend draft_backend target_cores draft_cores threads weights draft_weights
    max_context max_sequences kv_cache_tokens max_draft_tokens lookup_match lookup_tokens draft_ahead greedy_only
    context_buckets token_buckets kv_cache_dtype chat_template"""
DAEMON_SETTINGS = """socket socket_group max_queue drain_seconds template_variables sampling_defaults served_model_name
    log_level http metrics api_key_file allow_origin"""
REQUEST_SETTINGS = """system raw template_variables max_tokens stop ignore_eos sample temperature top_k top_p min_p seed
    presence_penalty frequency_penalty repetition_penalty logit_bias logprobs reference json_schema separate_reasoning
    reasoning_effort suffix continue_final_message min_tokens stop_token_ids prompt_logprobs regex choice grammar
    max_reasoning_tokens"""
GENERATION_FLAGS = f"{REQUEST_SETTINGS} no_speculation {MODEL_SETTINGS} socket config"
FLAGS_BY_COMMAND = {
    "generate": f"prompt_file json show_drafts {GENERATION_FLAGS}",
    "chat": GENERATION_FLAGS,
    "batch": f"output {GENERATION_FLAGS}",
    "serve": f"dry_run {MODEL_SETTINGS} {DAEMON_SETTINGS} config",
    "service": f"user install root {MODEL_SETTINGS} {DAEMON_SETTINGS} config",
    "replicas": f"ray_address cpus gpus neuron_cores {MODEL_SETTINGS} {DAEMON_SETTINGS} config",
    "status": "json socket config",
    "compile": f"output service dry_run {MODEL_SETTINGS} config",
    "check": f"golden no_reference save text service max_tokens tolerance {MODEL_SETTINGS} socket config",
    "bench": f"""drafts concurrency max_tokens temperature seed against against_model json plot trace {MODEL_SETTINGS}
        socket config""",
    "cache list": "service",
    "cache clear": "service",
}

RESULT_FIELDS = "model system_fingerprint text token_ids finish_reason prompt_tokens seed stats logprobs"
OPTIONAL_RESULT_FIELDS = "reasoning tool_calls stop_string prompt_logprobs"
STATS_FIELDS = """rounds drafted accepted cached_tokens first_token_seconds queue_seconds prefill_seconds decode_seconds
    tokens_per_second reference_tokens copied_tokens reasoning_tokens"""
LOGPROB_FIELDS = "token_id text bytes logprob special top rank"
CHUNK_FIELDS = "text token_ids logprobs pieces reasoning tool_calls finish_reason pass_seconds"
WORKER_FIELDS = "pid state device cores restarts"
STATUS_FIELDS = {
    "settings": f"{MODEL_SETTINGS} chat_template_digest template_variables sampling_defaults",
    "urls": "http metrics",
    "workers": "target draft",
    "weights": "format checkpoint_dtype checkpoint_quantization bytes has_experts",
    "resident_bytes": "daemon target draft",
    "kv_cache": "used_tokens capacity_tokens capacity_bytes token_bytes",
    "reloads": "count pending error",
    "queue": "running waiting limit",
    "totals": "requests completed tokens rounds drafted accepted verdicts hits",
    "request_seconds": "queue prefill decode",
    "seconds": "target draft other",
}
OTHER_STATUS_FIELDS = """state served_model_name system_fingerprint pid specd_version sampling_defaults acceptance
    tokens_per_second backend_reason draft_reason drafting_note no_speculation_reason"""
VLLM_METRICS_BY_TYPE = {
    "gauge": "num_requests_running num_requests_waiting kv_cache_usage_perc",
    "counter": """request_success_total prompt_tokens_total generation_tokens_total prefix_cache_queries_total
        prefix_cache_hits_total spec_decode_num_drafts_total spec_decode_num_draft_tokens_total
        spec_decode_num_accepted_tokens_total spec_decode_num_accepted_tokens_per_pos_total""",
    "histogram": """time_to_first_token_seconds e2e_request_latency_seconds request_queue_time_seconds
        request_prefill_time_seconds request_decode_time_seconds inter_token_latency_seconds
        request_time_per_output_token_seconds request_prompt_tokens request_generation_tokens""",
}
POST_ROUTES = """/v1/completions /v1/chat/completions /v1/responses /v1/responses/input_tokens /v1/messages
    /v1/messages/count_tokens /tokenize /detokenize /infill"""
ERROR_CLASSES = """SettingError RequestError BusyError DeadlineError CancelledError ConnectError AccessError WorkerError
    InternalError ModelError ProtocolError"""


def split_names(names):
    return set(names.split())


def get_public_attributes(value):
    return {name for name in dir(value) if not name.startswith("_")}


@pytest.mark.parametrize("command", FLAGS_BY_COMMAND)
def test_command_flags(command):
    help_text = run_command(*command.split(), "--help").stdout
    flags = re.findall(r"^  --([\w-]+)", help_text, re.MULTILINE)
    assert {flag.replace("-", "_") for flag in flags} == split_names(FLAGS_BY_COMMAND[command])


def test_client_classes_and_errors():
    shared_methods = {"generate", "stream", "generate_many", "status", "tokenize", "detokenize", "close"}
    assert get_public_attributes(specd.Client) >= shared_methods | {"as_completed"}
    assert get_public_attributes(specd.AsyncClient) >= shared_methods
    for client_class in (specd.Client, specd.AsyncClient):
        assert list(inspect.signature(client_class).parameters) == ["socket", "timeout"]
    for name in ERROR_CLASSES.split():
        assert issubclass(getattr(specd, name), specd.Error)
    assert issubclass(specd.DeadlineError, TimeoutError)
    assert callable(specd.launch)


def test_client_takes_every_request_setting_and_returns_documented_attributes(upgraded_daemon):
    settings = dict.fromkeys(f"{REQUEST_SETTINGS} speculation tools tool_choice parallel_tool_calls".split())
    with upgraded_daemon.client.stream(
        prompt="fox", timeout=60, **settings | {"max_tokens": 8, "logprobs": 1}
    ) as stream:
        chunks = list(stream)

    assert get_public_attributes(stream) >= {"result", "cancel"}
    assert get_public_attributes(chunks[0]) >= split_names(CHUNK_FIELDS)
    assert get_public_attributes(stream.result) >= split_names(f"{RESULT_FIELDS} {OPTIONAL_RESULT_FIELDS}")
    assert get_public_attributes(stream.result.stats) >= split_names(STATS_FIELDS)
    assert get_public_attributes(stream.result.logprobs[0].top[0]) >= split_names(LOGPROB_FIELDS)
    origins = {piece.origin for chunk in chunks for piece in chunk.pieces}
    assert {"free"} <= origins <= {"free", "accepted", "corrected"}


def test_socket_chunk_result_and_error_fields(upgraded_daemon):
    with upgraded_daemon.open_raw_connection() as (connection, replies):
        connection.sendall(pack_generate_message(prompt="fox", max_tokens=1, logprobs=1, stream=True))
        chunk = next(replies)
        result = next(replies)
        connection.sendall(pack_generate_message(prompt="fox", top_p=2))
        error = next(replies)

    assert chunk.keys() == split_names(f"type {CHUNK_FIELDS}")
    assert chunk["pieces"][0].keys() == {"text", "origin"}
    assert result.keys() == split_names(f"type {RESULT_FIELDS}")
    assert result["stats"].keys() >= split_names(STATS_FIELDS)
    assert result["logprobs"][0].keys() == split_names(LOGPROB_FIELDS)
    assert "top_p" in error.pop("message")
    assert error == {"type": "error", "kind": "SettingError", "code": None, "param": "top_p"}


def test_status_fields(upgraded_daemon):
    status = json.loads(run_command("status", "--json", env={"SPECD_SOCKET": upgraded_daemon.socket_path}).stdout)

    assert status.keys() == STATUS_FIELDS.keys() | split_names(OTHER_STATUS_FIELDS)
    for section, names in STATUS_FIELDS.items():
        assert status[section].keys() == split_names(names), section
    for worker in status["workers"].values():
        assert worker.keys() == split_names(WORKER_FIELDS)


def test_metric_names_types_and_labels(upgraded_daemon):
    upgraded_daemon.client.generate("fox", max_tokens=2)
    _, text = send_http_request(f"{upgraded_daemon.url}/metrics")

    expected_types = {f"vllm:{name}": kind for kind, names in VLLM_METRICS_BY_TYPE.items() for name in names.split()}
    expected_types |= {"specd:worker_restarts_total": "counter", "specd:worker_ready": "gauge"}
    assert dict(re.findall(r"^# TYPE (\S+) (\w+)$", text, re.MULTILINE)).items() >= expected_types.items()
    assert 'vllm:request_success_total{engine="0",finished_reason="length",model_name="compiled"}' in text
    assert re.search(r'specd:worker_ready\{.*worker="target"', text)


@pytest.mark.parametrize("path", POST_ROUTES.split())
def test_http_route_exists(upgraded_daemon, path):
    status_code, _ = send_http_request(upgraded_daemon.url + path, b"not JSON")
    assert status_code == 400


def test_http_speculation_fields(upgraded_daemon):
    _, text = send_http_request(f"{upgraded_daemon.url}/v1/completions", {"prompt": "fox", "max_tokens": 1})
    assert json.loads(text)["speculation"] == {"rounds": 1, "drafted": 0, "accepted": 0}


def test_bench_json_keys(upgraded_daemon, tmp_path):
    prompts_path = tmp_path / "prompts.txt"
    prompts_path.write_text("fox\n")
    completed = run_command("bench", prompts_path, "--json", "--max-tokens", 4, "--socket", upgraded_daemon.socket_path)
    report = json.loads(completed.stdout)

    assert report.keys() == split_names("overall categories settings concurrency against hit_rate latency_seconds")
    columns = "tokens_per_second speed_up tokens_a_round accepted_by_position first_token_seconds identical"
    assert report["overall"].keys() >= split_names(columns)
    latencies = report["latency_seconds"]["speculative"]
    assert latencies.keys() == split_names("request prompt_processing token_generation verification")
    assert latencies["request"].keys() == {"p50", "p90", "p99", "p100"}
