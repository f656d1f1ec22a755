"""Runs `specd serve` as an operator would, and connects to it as programs would."""

import asyncio
import http.client
import json
import socket
import tempfile
from contextlib import closing, contextmanager
from functools import cached_property
from pathlib import Path
from urllib.parse import urlsplit

import msgpack
import openai
import psutil

import specd
from tests.support.command import TIMEOUT_SECONDS, start_command, wait_until

ANY_PORT = "127.0.0.1:0"


class DaemonProcess:
    def __init__(self, command, socket_path):
        self.command = command
        self.socket_path = socket_path
        self.client = specd.Client(socket_path, timeout=TIMEOUT_SECONDS)

    def wait_until(self, condition):
        """Return the first status for which `condition(status)` is true. The daemon must keep running."""

        def get_matching_status():
            assert self.command.poll() is None, self.read_log()
            try:
                status = self.client.status()
            except specd.ConnectError:
                return None
            return status if condition(status) else None

        return wait_until(get_matching_status)

    @cached_property
    def url(self):
        return self.client.status()["urls"]["http"]

    def create_openai_client(self, client_class=openai.OpenAI, api_key="none"):
        return client_class(base_url=f"{self.url}/v1", api_key=api_key, max_retries=0, timeout=TIMEOUT_SECONDS)

    def get_worker(self, role):
        return psutil.Process(self.client.status()["workers"][role]["pid"])

    def wait_for_restart(self, role, restarts=1):
        def has_restarted(status):
            worker = status["workers"][role]
            return worker["state"] == "ready" and worker["restarts"] == restarts

        self.wait_until(has_restarted)

    def read_log(self):
        return self.socket_path.with_name("log").read_text()

    @contextmanager
    def open_raw_connection(self):
        """Yield a connected socket and an iterator over the messages that arrive on it."""
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(TIMEOUT_SECONDS)
            connection.connect(str(self.socket_path))
            with connection.makefile("rb", buffering=0) as file:
                yield connection, msgpack.Unpacker(file, read_size=4096)


class SyncOpenAIAdapter:
    """Gives `openai.AsyncOpenAI` the interface of `openai.OpenAI`, so that one test covers both."""

    def __init__(self, daemon, attribute_names=()):
        self._daemon = daemon
        self._attribute_names = attribute_names

    def __getattr__(self, name):
        return SyncOpenAIAdapter(self._daemon, (*self._attribute_names, name))

    def __call__(self, *arguments, **fields):
        async def call_method():
            async with self._daemon.create_openai_client(openai.AsyncOpenAI) as client:
                method = client
                for name in self._attribute_names:
                    method = getattr(method, name)
                response = await method(*arguments, **fields)
                return [chunk async for chunk in response] if fields.get("stream") else response

        return asyncio.run(call_method())


@contextmanager
def start_daemon(*arguments, socket_path=None, wait_until_ready=True, env=None, **options):
    """Yield a running `specd serve`. Its log is the file `log` beside the socket."""
    # pytest's temporary paths are too long for a Unix socket.
    with tempfile.TemporaryDirectory(prefix="specd-") as directory:
        socket_path = socket_path or Path(directory, "socket")
        # Test processes share the cores, where a second thread would mostly spin. A --threads flag overrides this.
        env = {"TMPDIR": directory, "SPECD_THREADS": 1} | (env or {})
        with (
            socket_path.with_name("log").open("a") as log_file,
            start_command("serve", "--socket", socket_path, *arguments, stderr=log_file, env=env, **options) as command,
        ):
            daemon = DaemonProcess(command, socket_path)
            if wait_until_ready:
                daemon.wait_until(lambda status: status["state"] == "ready")
            yield daemon


@contextmanager
def open_http_request(url, body=None, method=None, **headers):
    """Send a request that no client library has normalized, and yield its unread response."""
    data = json.dumps(body).encode() if isinstance(body, dict) else body
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    method = method or ("GET" if body is None else "POST")
    url_parts = urlsplit(url)
    with closing(http.client.HTTPConnection(url_parts.netloc, timeout=TIMEOUT_SECONDS)) as connection:
        connection.request(method, url_parts.path, data, headers)
        yield connection.getresponse()


def send_http_request(url, body=None, **options):
    """Return the status code and the text of the response."""
    with open_http_request(url, body, **options) as response:
        return response.status, response.read().decode()


def pack_generate_message(**fields):
    return msgpack.packb({"version": 1, "type": "generate", **fields}, unicode_errors="surrogatepass")
