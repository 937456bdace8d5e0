"""The real Claude Code and Codex CLI edit a file through a scripted model on loopback."""

import base64
import json
import os
import subprocess

import pytest

from deepseek_det.tools.cli import main
from tests.helpers import running_server

from ..calls import DETERMINISTIC, KEY
from .scripted import CUT, calling, write_scripted

pytestmark = pytest.mark.slow

CODEX_CONFIG = """
model_provider = "local"
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
features.plugins = false
features.apps = false
features.view_image = false

[model_providers.local]
name = "deepseek-det"
base_url = "{url}/v1"
env_key = "SERVER_KEY"
"""
DOT = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAAAAAA6fptVAAAACklEQVR4nGNg"  # a PNG of one pixel
DOT += "AAAAAgABSK+kcQAAAABJRU5ErkJggg=="
LINES = [f'Line {number} is "é" \\ {"long " * 20}.\n' for number in range(6)]
PATCH = f"*** Begin Patch\n*** Update File: notes.txt\n@@\n-old{CUT}\n+new\n*** End Patch\n"


def scripts(work):
    notes = str(work / "notes.txt")
    return {
        "claude": [
            calling("Read it.", "Read", file_path=notes),
            calling("Find a tool.", "ToolSearch", query="select:CronList", max_results=1),
            calling("Use it.", "CronList"),
            calling("See it.", "Read", file_path=str(work / "dot.png")),  # a 400, which it survives
            calling("Edit.", "Edit", file_path=notes, old_string=f"o{CUT}ld", new_string="new"),
            calling("Write.", "Write", file_path=f"{work}/long{CUT}.txt", content=CUT.join(LINES)),
            f"<think>Claude is done.</think>All{CUT} edited.",
        ],
        "shell": [
            calling("Look.", "exec_command", cmd="cat notes.txt"),
            calling("Ask.", "goals::get_goal"),
            calling("Change.", "exec_command", cmd="sed -i s/old/new/ notes.txt"),
            f"<think>The shell is done.</think>All{CUT} edited.",
        ],
        "patch": [
            calling("Search.", "tool_search", query="get the current goal"),
            calling("Ask now.", "goals::get_goal"),
            calling("Patch.", "apply_patch", input=PATCH),
            f"<think>The patch is done.</think>All{CUT} edited.",
        ],
    }


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    folder = tmp_path_factory.mktemp("work")
    (folder / "dot.png").write_bytes(base64.b64decode(DOT))
    return folder


@pytest.fixture(scope="module")
def recordings(tmp_path_factory):
    return tmp_path_factory.mktemp("recordings")


@pytest.fixture(scope="module")
def served(smollm, work, recordings, tmp_path_factory):
    folder = write_scripted(tmp_path_factory.mktemp("scripted"), smollm, scripts(work))
    flags = [DETERMINISTIC, "--api-key", KEY, "--transcript-dir", recordings]
    with running_server(folder, *flags, "--max-total-tokens", 2**17) as server:
        yield server
        assert "Traceback" not in server.log


@pytest.fixture
def run(programs, served, work, recordings, tmp_path):
    """Run an agent, check its edit and its recording, and return its events and its last chat."""
    (tmp_path / ".codex").mkdir()
    (tmp_path / ".codex" / "config.toml").write_text(CODEX_CONFIG.format(url=served.url))
    environment = {
        "PATH": f"{programs}{os.pathsep}{os.environ['PATH']}",
        "HOME": str(tmp_path),
        "SERVER_KEY": KEY,
        "ANTHROPIC_BASE_URL": served.url,
        "ANTHROPIC_API_KEY": KEY,
        "ANTHROPIC_MODEL": "deepseek",
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        "DISABLE_AUTOUPDATER": "1",
        "DISABLE_ERROR_REPORTING": "1",
        "DISABLE_TELEMETRY": "1",
    }

    def run(script, *command):
        (work / "notes.txt").write_text("old\n")
        for earlier in recordings.iterdir():
            earlier.unlink()
        done = subprocess.run(
            [*command, f"Script {script}. Edit the notes."],
            cwd=work,
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=400,
        )
        report = done.stdout[-4000:] + done.stderr[-2000:]
        assert done.returncode == 0 and "All edited." in done.stdout, report
        assert (work / "notes.txt").read_text() == "new\n", report
        (recording,) = recordings.iterdir()
        _, *lines = map(json.loads, recording.read_text().splitlines())
        assert len(lines) == len(scripts(work)[script])
        assert main(["verify", str(recording), "--url", served.url, "--api-key", KEY]) == 0
        messages = lines[-1]["request"]["messages"]
        answers = [message for message in messages if message["role"] == "assistant"]
        assert all(answer["reasoning_content"] for answer in answers)
        return list(map(json.loads, done.stdout.splitlines())), messages

    return run


def test_claude_code(run, work):
    flags = ["--permission-mode", "acceptEdits", "--output-format", "stream-json", "--verbose"]
    events, messages = run("claude", "claude", *flags, "-p")
    assert (work / "long.txt").read_text() == "".join(LINES)
    usage = [event["message"]["usage"] for event in events if event["type"] == "assistant"][-1]
    assert usage["cache_read_input_tokens"] > 10 * usage["input_tokens"]
    assert not [m for m in messages if m["role"] == "tool" and "Error" in str(m["content"])]


# Under the name of one of OpenAI's models, Codex offers a custom tool and a search for tools.
@pytest.mark.parametrize(("script", "model"), [("shell", "deepseek"), ("patch", "gpt-5.5")])
def test_codex(run, script, model):
    flags = ["--json", "--skip-git-repo-check", "--sandbox", "workspace-write", "--model", model]
    events, messages = run(script, "codex", "exec", *flags)
    usage = events[-1]["usage"]
    assert usage["cached_input_tokens"] > 0.4 * usage["input_tokens"]
    results = [message["content"] for message in messages if message["role"] == "tool"]
    assert '"goal"' in results[1]
