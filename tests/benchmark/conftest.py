import logging
import runpy
import sys

import pytest

from tests.helpers import ROOT


@pytest.fixture
def run(monkeypatch, capsys):
    """run("chart.py", "a.json"): what that script of benchmark/ prints."""

    def run_script(name, *arguments):
        path = ROOT / "benchmark" / name
        monkeypatch.syspath_prepend(path.parent)
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(path))["main"]()
        return capsys.readouterr().out

    logger = logging.getLogger("deepseek_det")
    level = logger.level
    handlers = list(logger.handlers)
    yield run_script
    logger.setLevel(level)
    logger.handlers[:] = handlers
