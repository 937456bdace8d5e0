"""`deepseek-det selftest`, over Gloo."""

import pytest

from deepseek_det.distributed.layout import Layout
from deepseek_det.models.families import parse_config
from deepseek_det.models.sizing import rank_size
from deepseek_det.models.synthetic import CONFIGS
from deepseek_det.tools.selftest import command as selftest
from deepseek_det.tools.selftest.models import layouts, one_of_each_family, widened


@pytest.mark.parametrize("name", one_of_each_family())
def test_every_family_runs_in_every_layout_of_eight_cards(name):
    config = parse_config(widened(CONFIGS[name], 8))
    assert len(layouts(8)) == 6
    for layout in layouts(8):
        if config.experts or layout.ep == 1:
            assert rank_size(config, layout).weight_bytes


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_every_family_passes_on_two_ranks(command, tmp_path):
    status, output = command("selftest", "--device", "cpu", "--report", tmp_path / "report")
    assert status == 0, output
    report = (tmp_path / "report").read_text()
    compared = report.count("the same bits") + report.count("this model has no experts")
    assert compared == 4 * len(one_of_each_family()) and "all-to-all" in report


@pytest.mark.slow
def test_it_fails_in_normal_mode_and_names_the_token(command, tmp_path, monkeypatch):
    flags = selftest._flags
    normal = {"enable_deterministic_inference": False, "dtype": "float32"}
    monkeypatch.setattr(selftest, "_flags", lambda *given: flags(*given).replace(**normal))
    monkeypatch.setattr(selftest, "layouts", lambda ranks: [Layout(), Layout(2, dp=2)])
    arguments = ["--device", "cpu", "--models", "v3", "--report", tmp_path / "report"]
    status, output = command("selftest", *arguments)
    assert status == 1 and "FAILED: token " in output and "FAILED in 1 layouts" in output


def test_ranks_that_do_not_finish_are_stopped_and_reported(command, tmp_path, monkeypatch):
    monkeypatch.setattr(selftest, "layouts", lambda ranks: [Layout(2)])
    arguments = ["--device", "cpu", "--models", "llama", "--report", tmp_path / "report"]
    status, _ = command("selftest", *arguments, "--timeout", 1)
    assert status == 1 and "not finished within --timeout 1 s" in (tmp_path / "report").read_text()
