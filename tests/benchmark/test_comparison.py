import asyncio
import itertools
import json
import threading
from xml.etree import ElementTree

import pytest
from aiohttp import web

from tests.helpers import running_server

SVG = "{http://www.w3.org/2000/svg}"


@pytest.fixture
def fake_server():
    """Its URL, and the bodies that it was sent. Under /short it gives a token too few."""
    bodies = []

    async def generate(request):
        bodies.append(body := await request.json())
        made = body["sampling_params"]["max_new_tokens"] - (request.match_info["kind"] == "short")
        answer = {"output_ids": [1] * made, "meta_info": {"completion_tokens": made}}
        return web.json_response(answer)

    async def flush(request):
        return web.Response()

    app = web.Application()
    loop = asyncio.new_event_loop()
    app.add_routes([web.post("/{kind}/generate", generate), web.post("/{kind}/flush_cache", flush)])
    runner = web.AppRunner(app)
    loop.run_until_complete(runner.setup())
    loop.run_until_complete(web.TCPSite(runner, "127.0.0.1", 0).start())
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    yield f"http://127.0.0.1:{runner.addresses[0][1]}", bodies
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.run_until_complete(runner.cleanup())
    loop.close()


def test_servers_get_the_same_work_and_runs_are_merged(run, fake_server, tmp_path):
    url, bodies = fake_server
    path = tmp_path / "results.jsonl"
    path.write_text('{"label": "old", "single": 100, "mixed": "8/8"}')
    run("compare_servers.py", f"a={url}/a", "--json", path, "--only", "single", "long")
    output = run("compare_servers.py", f"b={url}/b", "--json", path, "--only", "single", "long")
    assert bodies[:6] == bodies[6:] and bodies[0] != bodies[1]
    assert [len(body["input_ids"]) for body in bodies[:6]] == [128, 128, 16384, 16392, 16384, 16392]
    speed = json.loads(path.read_text().splitlines()[-2])["single"]
    assert (
        "| tokens/s | old | a | b |" in output
        and f"({speed / 100:.2f}×) |\n| long | not run |" in output
    )


def test_a_sessions_turn_goes_on_from_the_answer_before_it(run, fake_server):
    url, bodies = fake_server
    run("compare_servers.py", f"a={url}/a", "--only", "one-session", "--scale", 0.02)
    assert len(bodies) == 2 * 6 and len(bodies[0]["input_ids"]) == 1000
    for before, body in itertools.pairwise(bodies[:6]):
        history = before["input_ids"] + [1] * before["sampling_params"]["max_new_tokens"]
        assert body["input_ids"][: len(history)] == history != body["input_ids"]


def test_a_server_that_does_less_work_gets_no_figure(run, fake_server, capsys):
    url, _ = fake_server
    with pytest.raises(SystemExit, match="^failed: bad, single$"):
        run("compare_servers.py", f"bad={url}/short", f"good={url}/a", "--only", "single")
    output = capsys.readouterr().out
    assert "asked for 256 tokens, got 255" in output and "| tokens/s | good |" in output


@pytest.mark.slow
def test_every_workload_runs_on_a_real_server(run, checkpoint):
    names = "gsm8k single rollout prefill long chat serve groups score agents one-4k book"
    names += " three shared-8k one-session"
    with running_server(checkpoint("v2-lite"), "--api-key", "key") as server:
        output = run(
            "compare_servers.py",
            f"ours={server.url}",
            "--vocab",
            520,
            "--scale",
            0.02,
            "--api-key",
            "key",
            "--only",
            *names.split(),
        )
    assert output.count(" tokens/s\n") == 14 and output.count("| chat-") == 4


def test_bars_are_as_long_as_their_speeds(run, tmp_path):
    rows = [
        {"label": "a<&", "single": 50, "long": 7},
        {"label": "b", "single": 1},
        {"label": "b", "single": 200},
    ]
    (tmp_path / "in").write_text("\n".join(map(json.dumps, rows)))
    run("chart.py", tmp_path / "in", "--output", tmp_path / "out.svg", "--baseline", "b")
    chart = ElementTree.parse(tmp_path / "out.svg")
    *_, first, second, missing, only = (float(bar.get("width")) for bar in chart.iter(f"{SVG}rect"))
    assert first == 4 * second == only and missing == 0
    assert {"a<&", "200", "50.0 (0.25×)", "not run"} <= {
        text.text for text in chart.iter(f"{SVG}text")
    }


@pytest.mark.parametrize(
    "line", [b"{", b"[]", b"\xff", b'{"single": 1}', b'{"label": "a", "single": NaN}']
)
def test_a_bad_line_of_results_is_named(run, tmp_path, line):
    (tmp_path / "in").write_bytes(b"\n" + line)
    with pytest.raises(SystemExit, match="in, line 2: "):
        run("chart.py", tmp_path / "in", "--output", tmp_path / "out.svg")
