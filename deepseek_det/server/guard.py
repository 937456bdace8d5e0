"""The rule in front of all routes: which web pages, host names and keys are let in."""

import hmac
import ipaddress
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from ..config.server_args import ServerArgs
from ..config.validation import shown
from .apis import dialect_of

KEYLESS_PATHS = ("/health", "/health_generate", "/metrics")
# The routes that only ask or read start with these. Any other needs --admin-api-key, if it is set.
USER_PATHS = (
    "/generate",
    "/v1/",
    "/tokenize",
    "/detokenize",
    "/transcript",
    "/get_",
    "/model_info",
    "/server_info",
    "/weight_version",
    "/openapi.json",
)


def _listed(flag: str | None) -> list[str]:
    return [item.strip().rstrip("/").lower() for item in (flag or "").split(",") if item.strip()]


def _is_this_machine(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")
    return address.is_loopback or address.is_unspecified


class _Keys:
    def __init__(self, app: ASGIApp, args: ServerArgs) -> None:
        self._app = app
        self._user_key = args.api_key
        self._admin_key = args.admin_api_key

    def _refusal(self, scope: Scope) -> Response | None:
        dialect = dialect_of(scope["path"])
        headers = dict(scope["headers"])
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        sent = [token] if scheme.lower() == b"bearer" else []
        if dialect.key_header in headers:
            sent.append(headers[dialect.key_header])

        def has(key: str | None) -> bool:
            return key is not None and any(
                hmac.compare_digest(item.strip(), key.encode()) for item in sent
            )

        if scope["path"] in KEYLESS_PATHS or has(self._admin_key):
            return None
        if self._admin_key and not scope["path"].startswith(USER_PATHS):
            needed = "the admin API key"
        elif self._user_key and not has(self._user_key):
            needed = "the API key"
        else:
            return None
        advice = f"send {needed} as 'Authorization: Bearer KEY'"
        if dialect.key_header:
            advice += f" or '{dialect.key_header.decode()}: KEY'"
        return dialect.refuse(401, advice, {"WWW-Authenticate": "Bearer"})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await (self._refusal(scope) or self._app)(scope, receive, send)


class Guard:
    """Any page that a user opens can send requests to a server that the user's machine reaches.

    A browser marks them with Origin or Sec-Fetch-Site. A page whose own name has been pointed at
    loopback counts as the same site, but its name is in Host. Other programs pass both checks.
    """

    def __init__(self, app: ASGIApp, args: ServerArgs, address: str) -> None:
        """`address` is the IP address on which the server listens."""
        self._origins = _listed(args.allowed_origins)
        self._hosts = [args.host.lower(), *_listed(args.allowed_hosts)]
        self._checks_host = bool(args.allowed_hosts) or ipaddress.ip_address(address).is_loopback
        self._app: ASGIApp = _Keys(app, args)
        if self._origins:
            self._app = CORSMiddleware(
                self._app, allow_origins=self._origins, allow_methods=["*"], allow_headers=["*"]
            )

    def _is_own_host(self, header: str) -> bool:
        try:
            host = urlsplit(f"//{header}").hostname or ""
        except ValueError:
            return False
        return host in self._hosts or _is_this_machine(host)

    def _problem(self, headers: Headers) -> str | None:
        host = headers.get("host")
        if self._checks_host and host and not self._is_own_host(host):
            return f"the host {shown(host)} is not a name of this server; see --allowed-hosts"
        origin = headers.get("origin")
        if origin is not None and origin.lower() not in self._origins:
            return f"web pages of {shown(origin)} may not use this server; see --allowed-origins"
        if origin is None and headers.get("sec-fetch-site") in ("cross-site", "same-site"):
            return "web pages of other sites may not use this server; see --allowed-origins"
        return None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        problem = self._problem(Headers(scope=scope))
        app = dialect_of(scope["path"]).refuse(403, problem) if problem else self._app
        await app(scope, receive, send)
