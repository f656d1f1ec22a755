"""A mock Hugging Face Hub on the loopback interface, which serves a directory as one model."""

import hashlib
import json
import re
import secrets
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from huggingface_hub import constants, hf_api

HUB_MODEL_ID = "maker/model"
POLL_INTERVAL_SECONDS = 0.01


class MockHub(ThreadingHTTPServer):
    def __init__(self, directory, hf_home, model_id):
        super().__init__(("127.0.0.1", 0), MockHubHandler)
        self.directory = directory
        self.model_id = model_id
        self.commit = secrets.token_hex(20)
        self.fetched_files = set()  # omits range requests
        self.token = None  # if set, the model is gated and requires it
        self.supports_ranges = True
        self.forbidden_files = set()  # their content gets HTTP 403
        self.weights_unblocked = threading.Event()  # while it is clear, downloads of weights stall
        self.weights_unblocked.set()
        self.env = {
            "HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}",
            "HF_HOME": hf_home,
            "HF_HUB_CACHE": hf_home / "hub",
            "HF_TOKEN": "",
        }

    def redirect_this_process(self, monkeypatch):
        """Do what `env` does for a new process. huggingface_hub reads those variables when it is imported."""
        endpoint = self.env["HF_ENDPOINT"]
        url_template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url_template)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(self.env["HF_HUB_CACHE"]))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(hf_api.api, "endpoint", endpoint)

    def list_files(self):
        return [str(path.relative_to(self.directory)) for path in self.directory.rglob("*") if path.is_file()]

    def handle_error(self, request, client_address):
        """Ignore a client that has disconnected."""


class MockHubHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        path = unquote(urlsplit(self.path).path)
        file = path.removeprefix(f"/{hub.model_id}/resolve/").partition("/")[2]
        if path.startswith(f"/api/models/{hub.model_id}"):
            siblings = [{"rfilename": name} for name in hub.list_files()]
            self._send_reply(200, json.dumps({"id": hub.model_id, "sha": hub.commit, "siblings": siblings}).encode())
        elif hub.token and self.headers["Authorization"] != f"Bearer {hub.token}":
            self._send_reply(401, b"", {"X-Error-Code": "GatedRepo"})
        elif file not in hub.list_files():
            self._send_reply(404, b"", {"X-Error-Code": "EntryNotFound"})
        elif file in hub.forbidden_files and self.command == "GET":
            self._send_reply(403, b"")
        else:
            self._send_file(file)

    do_HEAD = do_GET

    def log_message(self, *ignored):
        pass

    def _send_file(self, file):
        hub = self.server
        content = (hub.directory / file).read_bytes()
        headers = {"ETag": f'"{hashlib.sha256(content).hexdigest()}"', "X-Repo-Commit": hub.commit}
        byte_range = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")
        if byte_range and hub.supports_ranges:
            start = int(byte_range[1])
            part = content[start : int(byte_range[2]) + 1]
            content_range = f"bytes {start}-{start + len(part) - 1}/{len(content)}"
            self._send_reply(206, part, headers | {"Content-Range": content_range})
            return
        if self.command == "GET" and not byte_range:
            hub.fetched_files.add(file)
            if file.endswith(".safetensors"):
                hub.weights_unblocked.wait()
        self._send_reply(200, content, headers)

    def _send_reply(self, status_code, body, headers=None):
        self.send_response(status_code)
        for name, value in (headers or {}).items():
            self.send_header(name, value)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)


@contextmanager
def start_mock_hub(directory, hf_home, model_id=HUB_MODEL_ID):
    """Yield a MockHub that serves `directory` as `model_id`. A client with its `env` keeps downloads in `hf_home`."""
    with MockHub(directory, hf_home, model_id) as hub:
        threading.Thread(target=hub.serve_forever, args=[POLL_INTERVAL_SECONDS]).start()
        try:
            yield hub
        finally:
            hub.weights_unblocked.set()
            hub.shutdown()
