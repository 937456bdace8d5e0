import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from deepseek_det.tools.cli import main
from tests.helpers import running_server

SMALL = ("--max-total-tokens", 16384, "--chunked-prefill-size", 96)
DETERMINISTIC = ("--enable-deterministic-inference", *SMALL)
CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 6}
_NOW = {"name": "now", "parameters": {"enum": [{"utc": True}]}}
TOOLS = {"tools": [{"function": _NOW}], "max_tokens": 200}
TOOLS["tool_choice"] = {"function": {"name": "now"}}


@pytest.fixture(scope="package")
def server(checkpoint):
    with running_server(checkpoint("v3"), *DETERMINISTIC) as server:
        yield server


@pytest.fixture
def command(capsys):
    """command("check", ...): the exit status of `deepseek-det`, and all that it printed."""

    def call(*argv):
        capsys.readouterr()
        status = main(list(map(str, argv)))
        printed = capsys.readouterr()
        return status, printed.out + printed.err

    return call


def lines_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@contextlib.contextmanager
def stub_server(respond):
    """The URL of a loopback server.

    `respond(route, body, headers)` gives a status, and bytes or a JSON value.
    """

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, reply = respond(self.path, json.loads(body) if body else None, self.headers)
            self.send_response(status)
            self.end_headers()
            self.wfile.write(reply if isinstance(reply, bytes) else json.dumps(reply).encode())

        do_POST = do_GET

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as stub:
        threading.Thread(target=stub.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{stub.server_port}"
        finally:
            stub.shutdown()
