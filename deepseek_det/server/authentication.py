"""The API key, which every request meets first."""

import hmac

from starlette.types import ASGIApp, Receive, Scope, Send

from .replies import error_reply

KEYLESS_PATHS = ("/health", "/health_generate")


class Authentication:
    def __init__(self, app: ASGIApp, api_key: str | None) -> None:
        self._app = app
        self._key = api_key.encode() if api_key else None

    def _admits(self, scope: Scope) -> bool:
        if self._key is None or scope["path"] in KEYLESS_PATHS:
            return True
        scheme, _, token = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
        return scheme.lower() == b"bearer" and hmac.compare_digest(token.strip(), self._key)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if not self._admits(scope):
            advice = "send the API key as 'Authorization: Bearer KEY'"
            app = error_reply(401, advice, {"WWW-Authenticate": "Bearer"})
        await app(scope, receive, send)
