"""Runs the commands of the guide to harnesses.

It needs `lm_eval` and `inspect` on the PATH: pip install 'lm-eval[api]' inspect-ai openai
"""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from collections import defaultdict
from contextlib import suppress

import pytest

from tests.helpers import ROOT, child_environment, free_port

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]


def guide_script():
    page = (ROOT / "docs/evaluate.md").read_text()
    section = page.partition("## Run a harness")[2].partition("\n## ")[0]
    blocks = re.findall(r"(?s)```sh\n(.*?)```", section)
    return "".join(["set -e\n", *blocks]).replace("30000", str(free_port()))


def samples_of(log):
    found = defaultdict(list)
    for sample in log["samples"]:
        found[sample["id"]].append(sample["output"]["completion"])
    return {question: sorted(texts) for question, texts in found.items()}


def test_the_guide_repeats_its_scores_and_proves_them(smollm, tmp_path):
    if not (shutil.which("lm_eval") and shutil.which("inspect")):
        pytest.skip("needs lm-eval and inspect-ai")
    folder = shutil.copytree(ROOT / "examples/evaluation", tmp_path / "evaluation")
    (launcher := tmp_path / "deepseek-det").write_text(
        f'#!/bin/sh\nexec "{sys.executable}" -m deepseek_det "$@"\n'
    )
    launcher.chmod(0o755)
    with (tmp_path / "output").open("w") as file:
        shell = subprocess.Popen(
            ["bash", "-c", guide_script()],
            cwd=folder,
            env=child_environment() | {"PATH": f"{tmp_path}:{os.environ['PATH']}"},
            stdout=file,
            stderr=file,
            start_new_session=True,
        )
        try:
            shell.wait()
        finally:
            with suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGKILL)
    output = (tmp_path / "output").read_text()
    assert shell.returncode == 1 and "  dtype: bfloat16 in A, float32 in B" in output, output

    alone, crowded, _ = re.findall(r"\|capitals\|.*exact_match.*", output)
    assert alone == crowded
    alone, crowded, _ = (
        json.loads(path.read_text()) for path in sorted(folder.glob("logs/*.json"))
    )
    assert alone["results"]["scores"] == crowded["results"]["scores"]
    assert alone["results"]["scores"][0]["reducer"] == "pass_at_4"
    assert samples_of(alone) == samples_of(crowded)
    assert max(len(set(texts)) for texts in samples_of(alone).values()) == 4
    assert "VERIFIED: 40 answers" in output
    # Each answer of the second runs was one of the first runs', or there would be more.
    assert re.search(r"\d+ of 20 answers differ in their tokens", output)
    assert "only in" not in output and "float32 in B" in (folder / "diff.html").read_text()
