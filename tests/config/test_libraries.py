"""What the installers may bring, and what a start says about it."""

import importlib.metadata
import logging
import tomllib

import pytest
from packaging.requirements import Requirement

from deepseek_det import StartupError
from deepseek_det.config.libraries import TESTED, untested_libraries
from deepseek_det.config.server_args import ServerArgs
from deepseek_det.engine import startup
from tests.helpers import ROOT, resolved_args

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


@pytest.mark.parametrize(
    ("name", "version", "is_tested"),
    [
        ("torch", "2.11.0+cu130", True),
        ("torch", "2.16.0", False),
        ("triton", "3.6.0", True),
        ("triton", "3.8.0", False),
        ("fa3", "0.4.2.post2+cu130", True),
        ("fa3", "0.4.10", False),
        ("transformers", "5.27.1", True),
        ("transformers", "5.28.0.dev0", False),
    ],
)
def test_a_release_outside_the_tested_ones_is_named(name, version, is_tested, monkeypatch):
    monkeypatch.setattr(importlib.metadata, "version", lambda distribution: version)
    notices = [line.partition(" has not")[0] for line in untested_libraries([name])]
    assert notices == ([] if is_tested else [f"{TESTED[name].distribution} {version}"])


def test_the_start_logs_it(checkpoint, monkeypatch, caplog):
    monkeypatch.setitem(TESTED, "torch", TESTED["torch"]._replace(releases="<1"))
    with caplog.at_level(logging.WARNING, "deepseek_det"):
        startup.make_plan(ServerArgs(str(checkpoint("v3")), device="cpu"))
    assert "has not been tested with deepseek-det; torch<1 has" in caplog.text


@pytest.mark.parametrize("extra", ["gpu", "fa3", "flashinfer"])
def test_a_gpu_extra_leaves_an_installer_only_tested_releases(extra, monkeypatch):
    pins = {}
    for requirement in map(Requirement, PROJECT["optional-dependencies"][extra]):
        (pin,) = requirement.specifier
        assert pin.operator == "=="
        pins[requirement.name] = pin.version.replace("*", "0")
    monkeypatch.setattr(importlib.metadata, "version", pins.__getitem__)
    assert untested_libraries(["torch", "triton", extra]) == []


@pytest.mark.parametrize(
    ("backend", "flag"), [("fa3", "--attention-backend triton"), ("triton", "--device cpu")]
)
def test_a_backend_that_does_not_load_names_the_flag_that_works(backend, flag, monkeypatch):
    def built_for_another_torch(name, is_emulated):
        raise RuntimeError("undefined symbol")

    monkeypatch.setattr(startup, "backend_class", built_for_another_torch)
    with pytest.raises(StartupError, match=rf"\(undefined symbol\); start with {flag},"):
        startup._check_libraries(resolved_args(device="cuda", attention_backend=backend))
