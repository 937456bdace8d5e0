"""What every request meets first: the API key, and whether the server is open."""

import hmac

from starlette.types import ASGIApp, Receive, Scope, Send

from .replies import error_reply

KEYLESS_PATHS = ("/health", "/health_generate")


class Gate:
    def __init__(self, api_key: str | None) -> None:
        self._key = api_key.encode() if api_key else None
        self._app: ASGIApp | None = None
        self._why_closed = "the server is starting"

    def open(self, app: ASGIApp) -> None:
        self._app = app

    def close(self, reason: str) -> None:
        """Requests that are already in carry on."""
        self._app, self._why_closed = None, reason

    def _admits(self, scope: Scope) -> bool:
        if self._key is None or scope["path"] in KEYLESS_PATHS:
            return True
        scheme, _, token = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
        return scheme.lower() == b"bearer" and hmac.compare_digest(token.strip(), self._key)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app or error_reply(503, self._why_closed)
        if not self._admits(scope):
            app = error_reply(401, "send the API key as 'Authorization: Bearer KEY'", {"WWW-Authenticate": "Bearer"})
        await app(scope, receive, send)
