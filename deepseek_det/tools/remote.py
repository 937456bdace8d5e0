"""A small client for SGLang's native HTTP API, as this server, SGLang and sglang-router
speak it.
"""

import json
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPException
from typing import Any
from urllib.parse import urlsplit

Json = dict[str, Any]

FLUSH_SECONDS = 5.0  # a server may count a request as running for a moment after it has answered
_LOOPBACK = ("localhost", "127.0.0.1", "::1")


class RemoteError(RuntimeError):
    """A server could not be reached, or refused."""

    def __init__(self, message: str, status: int | None = None, body: bytes = b"") -> None:
        super().__init__(message)
        self.status = status
        self.body = body


def base_url(address: str, port: int | None = None) -> str:
    """`address` may leave out the scheme. `port` is used if it names none."""
    scheme, _, rest = address.rpartition("://")
    host, slash, path = rest.rstrip("/").partition("/")
    host = f"[{host}]" if host.count(":") > 1 and not host.startswith("[") else host
    if port is not None and ":" not in host.rpartition("]")[2]:
        host += f":{port}"
    url = f"{scheme or 'http'}://{host}{slash}{path}"
    try:
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return url
    except ValueError as error:
        raise RemoteError(f"{address} is not a server's address: {error}") from None
    raise RemoteError(f"{address} is not a server's address, such as http://127.0.0.1:30000")


class Remote:
    """Safe to use from several threads."""

    def __init__(
        self,
        url: str,
        api_key: str | None = None,
        admin_api_key: str | None = None,
        timeout: float = 3600,
    ) -> None:
        self.url = url
        self._key = api_key
        self._admin_key = admin_api_key or api_key
        self._timeout = timeout
        direct = urlsplit(url).hostname in _LOOPBACK  # a proxy's loopback is not ours
        self._opener = urllib.request.build_opener(
            urllib.request.ProxyHandler({} if direct else None)
        )

    def _fetch(self, route: str, body: Json | None, key: str | None) -> bytes:
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(
            self.url + route, data, {"Content-Type": "application/json"}
        )
        if key:
            request.add_unredirected_header("Authorization", f"Bearer {key}")
        try:
            try:
                with self._opener.open(request, timeout=self._timeout) as response:
                    return bytes(response.read())
            except urllib.error.HTTPError as error:
                with error:
                    reply = error.read(2**20)
                reason = " ".join(reply[:500].decode(errors="replace").split())
                raise RemoteError(
                    f"{self.url}{route} answered {error.code}: {reason}", error.code, reply
                ) from None
        except (OSError, HTTPException) as error:
            raise RemoteError(
                f"no answer from {self.url}{route}: {getattr(error, 'reason', error)}"
            ) from error

    def _parse(self, route: str, data: bytes) -> Any:
        try:
            value = json.loads(data)
        except ValueError:
            raise RemoteError(
                f"{self.url}{route} did not answer with JSON: {data[:80]!r}"
            ) from None
        if isinstance(value, dict) and "error" in value:  # on a stream, the status is 200
            raise RemoteError(f"{self.url}{route} answered with an error: {value['error']}")
        return value

    def post(self, route: str, body: Json) -> Any:
        return self._parse(route, self._fetch(route, body, self._key))

    def info(self, name: str) -> Json:
        """`model_info` or `server_info`, under either of its routes; empty where there
        is neither.
        """
        for route in (f"/{name}", f"/get_{name}"):
            try:
                return dict(self._parse(route, self._fetch(route, None, self._key)))
            except RemoteError as error:
                if error.status != 404:
                    raise
        return {}

    def flush_cache(self) -> bool:
        """False if the server stays busy."""
        deadline = time.monotonic() + FLUSH_SECONDS
        while time.monotonic() < deadline:
            try:
                self._fetch("/flush_cache", {}, self._admin_key)
                return True
            except RemoteError as error:
                if error.status != 400:
                    raise
            time.sleep(0.1)
        return False

    def generate(self, body: Json) -> list[Json]:
        """The finished answers in order, as a list even for one prompt, streamed or not."""
        data = self._fetch("/generate", body, self._key)
        if body.get("stream"):
            lines = [line[5:].strip() for line in data.split(b"\n") if line.startswith(b"data:")]
            events = [self._parse("/generate", line) for line in lines if line != b"[DONE]"]
            latest = {event.get("index", 0): event for event in events}
            answers = [latest[index] for index in sorted(latest)]
        else:
            reply = self._parse("/generate", data)
            answers = reply if isinstance(reply, list) else [reply]
        for answer in answers or [None]:
            finish = (
                answer.get("meta_info", {}).get("finish_reason")
                if isinstance(answer, dict)
                else None
            )
            if not finish or finish.get("type") == "abort":
                raise RemoteError(
                    f"{self.url}/generate did not finish an answer: {finish or str(answer)[:200]}"
                )
        return answers

    def generate_each(self, bodies: list[Json]) -> list[Json]:
        """One answer to each body, all asked at once."""
        with ThreadPoolExecutor(len(bodies)) as pool:
            return [answers[0] for answers in pool.map(self.generate, bodies)]
