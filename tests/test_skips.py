"""CI runs pytest with --strict-skips, so that no test stops running unseen."""

import subprocess
import sys

from .helpers import ROOT, child_environment

TESTS = """
import pytest

def test_unexpected():
    pytest.skip("a file is missing")

def test_expected():
    pytest.skip("a CPU has one form")

@pytest.mark.gpu
def test_on_a_gpu():
    pytest.skip("needs Hopper")
"""


def test_an_unexpected_skip_fails_a_test_or_a_whole_file(tmp_path):
    (tmp_path / "test_some.py").write_text(TESTS)
    (tmp_path / "test_all.py").write_text("import pytest\npytest.importorskip('absent_library')")
    options = ["-p", "tests.conftest", "--strict-skips", "--continue-on-collection-errors"]
    command = [sys.executable, "-m", "pytest", "-q", "-c", ROOT / "pyproject.toml", *options]
    result = subprocess.run(
        [*command, tmp_path], cwd=ROOT, env=child_environment(), capture_output=True, text=True
    )
    assert "1 failed, 2 skipped, 1 error" in result.stdout, result.stdout + result.stderr
