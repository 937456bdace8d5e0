"""Agent frameworks, unchanged, against SmolLM2 on loopback.

A framework is skipped unless it is installed here, or in the environment of AGENTS_PYTHON:
pip install openai openai-agents 'pydantic-ai-slim[openai]' inspect-ai
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers import running_server

from ..calls import DETERMINISTIC

pytestmark = pytest.mark.slow

PYTHON = os.environ.get("AGENTS_PYTHON", sys.executable)
TASKS = Path(__file__).with_name("agent_clients.py")
MODULES = {
    "openai_package": "openai",
    "openai_agents": "agents",
    "pydantic_ai": "pydantic_ai",
    "inspect_ai": "inspect_ai",
}
RUNS = [[task, route] for task in list(MODULES)[1:] for route in ("chat", "responses")]


@pytest.fixture(scope="module")
def served(smollm):
    flags = [DETERMINISTIC, "--tool-call-parser", "qwen", "--context-length", 2048]
    with running_server(smollm, *flags, "--max-total-tokens", 8192) as server:
        yield server
        assert "Traceback" not in server.log


@pytest.mark.parametrize("run", [["openai_package"], *RUNS], ids=" ".join)
def test_a_framework_calls_a_tool_and_gets_a_structured_answer(served, tmp_path, run):
    task, *route = run
    if subprocess.run([PYTHON, "-c", f"import {MODULES[task]}"], capture_output=True).returncode:
        pytest.skip(f"needs {MODULES[task]}")
    done = subprocess.run(
        [PYTHON, TASKS, task, f"{served.url}/v1", *route],
        cwd=tmp_path,
        env=os.environ | {"HOME": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-4000:]
    result = json.loads(done.stdout.splitlines()[-1])
    assert set(result["asked"]) == {"Paris"}
    assert result["report"]["city"] == "Paris" and result["report"]["sky"] in ("sunny", "rainy")
