import json
import subprocess
import sys

import pytest

from deepseek_det.models.synthetic import CONFIGS

from ..helpers import ROOT, child_environment


@pytest.mark.slow
def test_the_batch_invariance_script_finds_differences_only_without_the_flag(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIGS["gpt-oss-mxfp4"]))
    flags = (
        "--load-format dummy --num-layers 2 --device cpu --dtype float32 --num-prompts 12 "
        "--max-prompt-length 140"
    )
    command = [
        sys.executable,
        ROOT / "benchmark/check_batch_invariance.py",
        "--model-path",
        tmp_path,
        *flags.split(),
    ]
    result = subprocess.run(
        [*command, "--output-length", "5"], env=child_environment(), capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    deterministic, normal = result.stdout.split("2 layers, normal")
    assert deterministic.count(": 0 of 12 answers differ") == normal.count("; first at prompt") == 2
