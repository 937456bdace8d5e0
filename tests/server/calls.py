"""Plain HTTP calls to a test's own server."""

import http.client
import json
import time
from contextlib import closing
from dataclasses import dataclass

from tests.helpers import Server

DETERMINISTIC = "--enable-deterministic-inference"
KEY = "sk-test-6f1d2c"
THINK_END = 519
POISON = 518
ENDLESS = {
    "input_ids": [2],
    "sampling_params": {"max_new_tokens": None, "ignore_eos": True, "logit_bias": {"300": 1e3}},
}


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return result


@dataclass
class Reply:
    status: int
    headers: http.client.HTTPMessage
    raw: bytes

    @property
    def json(self):
        return json.loads(self.raw)

    @property
    def message(self):
        return self.json["error"]["message"]

    @property
    def events(self):
        """Split as the laxest client would, at everything that Python calls a line break."""
        assert self.headers["content-type"].startswith("text/event-stream")
        *lines, last = filter(None, self.raw.decode().splitlines())
        assert last == "data: [DONE]" and all(line.startswith("data: {") for line in lines)
        return [json.loads(line[6:]) for line in lines]


def finish(connection):
    with closing(connection), connection.getresponse() as response:
        return Reply(response.status, response.headers, response.read())


@dataclass
class Api:
    server: Server
    key: str | None = None

    def begin(self, path, body=None, method=None, headers=None):
        """Send a request and leave its reply unread. A dict goes as JSON."""
        connection = http.client.HTTPConnection("127.0.0.1", self.server.port, timeout=300)
        headers = ({"Authorization": f"Bearer {self.key}"} if self.key else {}) | (headers or {})
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        connection.request(method or ("GET" if body is None else "POST"), path, data, headers)
        return connection

    def call(self, *request, **options):
        return finish(self.begin(*request, **options))

    def ok(self, path, body=None):
        reply = self.call(path, body)
        assert reply.status == 200, reply.raw
        return reply.json

    def generate(self, prompt, sampling=None, **fields):
        key = "text" if isinstance(prompt[0], str) else "input_ids"
        sampling = {"max_new_tokens": 8} | (sampling or {})
        return self.ok(
            "/generate",
            {key: prompt, "sampling_params": sampling, "return_logprob": True, **fields},
        )

    def wait_for_requests(self, count):
        wait_until(lambda: self.ok("/get_load")[0]["num_reqs"] == count)

    def wait_until_idle(self):
        self.wait_for_requests(0)
        (load,) = self.ok("/get_load?audit=true")
        assert (load["num_tokens"], load["leaked_slots"]) == (0, 0)


def lasting(result):
    """A /generate answer without what may differ from run to run."""
    passing = ("id", "e2e_latency", "cached_tokens", "num_retractions")
    meta = {key: value for key, value in result["meta_info"].items() if key not in passing}
    return {"text": result.get("text"), "output_ids": result["output_ids"], **meta}
