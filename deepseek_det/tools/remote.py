"""A client for SGLang's native HTTP API, which this server, SGLang and sglang-router speak."""

import json
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any
from urllib.parse import urlsplit

import httpx

from ..errors import RemoteError

Json = dict[str, Any]

FLUSH_SECONDS = 5.0  # a server may count a request as running for a moment after it has answered
_LOOPBACK = ("localhost", "127.0.0.1", "::1")


def base_url(address: str, port: int | None = None) -> str:
    """Return the URL of an address, which may leave out the scheme. `port` is its default."""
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


def _with_next_event(answer: Json, event: Json) -> Json:
    """Return a streamed answer so far. An event holds all of it, or only what is new."""
    meta = event.get("meta_info", {})
    earlier = answer.get("output_ids", [])
    token_ids = earlier + event.get("output_ids", [])
    if not earlier or len(token_ids) != meta.get("completion_tokens"):
        return event
    meta = answer["meta_info"] | {key: value for key, value in meta.items() if value != []}
    for key, entries in answer["meta_info"].items():
        if key.startswith("output_") and isinstance(entries, list):
            meta[key] = entries + event["meta_info"].get(key, [])
    text = {"text": answer["text"] + event["text"]} if "text" in answer else {}
    return event | text | {"output_ids": token_ids, "meta_info": meta}


class Remote:
    """One server. Several threads may use it at once."""

    def __init__(
        self,
        url: str,
        api_key: str | None = None,
        admin_api_key: str | None = None,
        timeout: float = 3600,
    ) -> None:
        self.url = url
        self._key = api_key or admin_api_key
        self._admin_key = admin_api_key or api_key
        self._options: Json = {
            "timeout": timeout,
            "verify": httpx.create_ssl_context(),  # made once, since that is slow
            "trust_env": urlsplit(url).hostname not in _LOOPBACK,  # a proxy's loopback is not ours
            # With no idle connections, there is nothing to close and none can go stale.
            "limits": httpx.Limits(max_connections=None, max_keepalive_connections=0),
        }
        self._http = httpx.Client(**self._options)

    def _request(self, route: str, content: bytes | None, key: str | None) -> httpx.Request:
        headers = {"Content-Type": "application/json"}
        if key:
            headers["Authorization"] = f"Bearer {key}"
        method = "GET" if content is None else "POST"
        return self._http.build_request(method, self.url + route, content=content, headers=headers)

    @contextmanager
    def _explained(self, route: str) -> Iterator[None]:
        try:
            yield
        except httpx.HTTPStatusError as error:
            reply = error.response
            refusal = ""
            with suppress(ValueError, LookupError, TypeError):
                refusal = str(reply.json()["error"]["message"])
            reason = " ".join((refusal or reply.text)[:500].split())
            message = f"{self.url}{route} answered {reply.status_code}: {reason}"
            raise RemoteError(message, reply.status_code, refusal) from None
        except (httpx.LocalProtocolError, UnicodeEncodeError):  # their messages would show the key
            raise RemoteError("an API key must be visible ASCII without spaces") from None
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            reason = str(error) or type(error).__name__
            raise RemoteError(f"no answer from {self.url}{route}: {reason}") from error

    def _fetch(self, route: str, body: Json | None, key: str | None) -> bytes:
        content = None if body is None else json.dumps(body).encode()
        with self._explained(route):
            return self._http.send(self._request(route, content, key)).raise_for_status().content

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

    async def post_async(self, route: str, content: bytes) -> Any:
        with self._explained(route):
            # httpx's pool is slow with hundreds of connections, so each request has its own.
            async with httpx.AsyncClient(**self._options) as http:
                reply = await http.send(self._request(route, content, self._key))
            return self._parse(route, reply.raise_for_status().content)

    def info(self, name: str) -> Json:
        """Return `model_info` or `server_info`, or nothing if the server has no such route."""
        for route in (f"/{name}", f"/get_{name}"):
            try:
                return dict(self._parse(route, self._fetch(route, None, self._key)))
            except RemoteError as error:
                if error.status != 404:
                    raise
        return {}

    def flush_cache(self) -> bool:
        """Flush the radix cache, and return False if the server stays too busy for that."""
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
        """Return the finished answers in order, as a list even for one prompt, streamed or not."""
        data = self._fetch("/generate", body, self._key)
        if body.get("stream"):
            lines = [line[5:].strip() for line in data.split(b"\n") if line.startswith(b"data:")]
            events = [self._parse("/generate", line) for line in lines if line != b"[DONE]"]
            latest: dict[int, Json] = {}
            for event in events:
                index = event.get("index", 0)
                latest[index] = _with_next_event(latest.get(index, {}), event)
            answers = [latest[index] for index in sorted(latest)]
        else:
            reply = self._parse("/generate", data)
            answers = reply if isinstance(reply, list) else [reply]
        for answer in answers or [{}]:
            meta = answer.get("meta_info", {}) if isinstance(answer, dict) else {}
            finish = meta.get("finish_reason")
            if not finish or finish.get("type") == "abort":
                raise RemoteError(
                    f"{self.url}/generate did not finish an answer: {finish or str(answer)[:200]}"
                )
        return answers

    def generate_each(self, bodies: list[Json]) -> list[Json]:
        """Send all bodies at once, and return one answer to each."""
        with ThreadPoolExecutor(len(bodies)) as pool:
            return [answers[0] for answers in pool.map(self.generate, bodies)]
