import subprocess
import sys

import pytest

from tests.helpers import ROOT, child_environment

pytestmark = pytest.mark.slow


def table(script, *flags):
    """In a process of its own, since these scripts fork."""
    command = [sys.executable, ROOT / "benchmark" / script, *flags]
    output = subprocess.check_output(command, env=child_environment(), text=True)
    return [line.strip("| ").split(" | ") for line in output.splitlines()[2:]]


def test_the_streams_benchmark_counts_an_event_for_each_token():
    flags = ["--streams", "3", "--tokens", "5", "--incremental", "--reasoning-parser", "none"]
    rows = table("frontend/bench_streams.py", *flags)
    assert [row[1:3] for row in rows] == [["3", "1.000"]] * 5


def test_the_turns_benchmark_reports_each_context(smollm):
    rows = table(
        "frontend/bench_turns.py", "--tokenizer-path", smollm, "--tokens", "5000", "--turns", "1"
    )
    assert [row[0] for row in rows] == ["5,000"]


def test_the_bystander_benchmark_reports_each_status():
    rows = table("frontend/bench_bystander.py", "--only", "/generate (10 MB|a text)")
    assert [row[2] for row in rows] == ["400", "200"]
