"""What the server lets in: web pages, host names and keys."""

import asyncio

import httpx
import pytest
from starlette.responses import Response

from deepseek_det import StartupError
from deepseek_det.config.server_args import ServerArgs
from deepseek_det.server.guard import Guard

PAGE = "http://localhost:3000"


def ask(headers, path="/generate", method="POST", address="127.0.0.1", **flags):
    """The reply of a guard in front of an app that answers 200."""

    async def run():
        transport = httpx.ASGITransport(Guard(Response(), ServerArgs("m", **flags), address))
        async with httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1") as client:
            return await client.request(method, path, headers=headers)

    return asyncio.run(run())


def routes(api):
    paths = api.ok("/openapi.json")["paths"]
    listed = [(path, method.upper()) for path in paths for method in paths[path]]
    return [*listed, ("/transcript", "POST")]


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "https://other.example", "Content-Type": "text/plain"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "cross-site"},
        {"Host": "other.example:30000"},
    ],
)
def test_no_route_of_a_default_server_answers_another_site(api, headers):
    for path, method in routes(api):
        reply = api.call(path, None, method, headers)
        assert reply.status == 403 and "--allowed-" in reply.message, path


@pytest.mark.parametrize("host", ["localhost:1", "LOCALHOST", "127.0.0.2", "[::1]:1", "0.0.0.0:1"])
def test_programs_and_the_address_bar_get_in_by_any_name_of_loopback(host):
    for headers in ({}, {"Sec-Fetch-Site": "none"}, {"Sec-Fetch-Mode": "cors"}):
        assert ask(headers | {"Host": host}).status_code == 200


@pytest.mark.parametrize(
    "host", ["localhost.example", "127.0.0.1.example", "[::1", "proxy.example"]
)
def test_another_host_needs_a_listing_or_a_server_that_is_not_on_loopback(host):
    assert ask({"Host": host}).status_code == 403
    assert ask({"Host": host}, address="0.0.0.0").status_code == 200
    listed = ask({"Host": host}, allowed_hosts="a, proxy.example")
    assert listed.status_code == (200 if host == "proxy.example" else 403)


def test_a_listed_page_passes_its_preflight_and_may_read_the_reply():
    flags = {"allowed_origins": f"https://a.example,{PAGE}/", "api_key": "key"}
    asking = {
        "Access-Control-Request-Method": "POST",
        "Access-Control-Request-Headers": "authorization",
    }
    preflight = ask({"Origin": PAGE, **asking}, method="OPTIONS", **flags)
    reply = ask({"Origin": PAGE, "Authorization": "Bearer key"}, **flags)
    for passed in (preflight, reply):
        assert (passed.status_code, passed.headers["access-control-allow-origin"]) == (200, PAGE)
    assert ask({"Origin": PAGE}, **flags).status_code == 401
    assert ask({"Origin": f"{PAGE}1", "Authorization": "Bearer key"}, **flags).status_code == 403


@pytest.mark.parametrize("origins", ["*", "localhost:3000", "http://a/page"])
def test_what_is_no_origin_is_refused_at_the_start(origins):
    with pytest.raises(StartupError, match="--allowed-origins"):
        ServerArgs("m", allowed_origins=origins)


@pytest.mark.parametrize("api_key", [None, "user"])
def test_only_the_admin_key_opens_a_route_that_changes_or_traces_the_server(api, api_key):
    flags = {"api_key": api_key, "admin_api_key": "admin"}
    closed = set()
    for path, method in routes(api):
        assert ask({"Authorization": "Bearer admin"}, path, method, **flags).status_code == 200
        if ask({"Authorization": "Bearer user"}, path, method, **flags).status_code == 401:
            closed.add(path)
    verbs = {path.split("_")[0] for path in closed}
    changing = "abort continue destroy flush hash init pause release reset resume trace update"
    assert verbs == {f"/{verb}" for verb in changing.split()}
    assert not any(path.startswith(tuple(verbs)) for path in dict(routes(api)).keys() - closed)


def test_neither_key_leaves_the_http_process():
    args = ServerArgs("m", api_key="first-secret", admin_api_key="second-secret")
    assert "secret" not in repr([args, dict(args.without_keys())])
