import os
import shutil
import subprocess
import sys

import psutil
import pytest

from deepseek_det import __version__, launch_server
from deepseek_det.tools import demo
from deepseek_det.tools.cli import COMMANDS, main
from tests.helpers import ROOT, child_environment


def sections(output):
    """The demo's verdicts: without the flag, then with it, for each model."""
    return [
        line.split(":")[0].strip()
        for line in output.splitlines()
        if line.startswith(("    IDENT", "    DIFF"))
    ]


def test_the_package_runs_as_a_module():
    command = [sys.executable, "-m", "deepseek_det", "--version"]
    assert (
        subprocess.check_output(command, text=True, env=child_environment())
        == f"deepseek-det {__version__}\n"
    )


@pytest.mark.parametrize("name", ["serve", *COMMANDS])
def test_every_command_has_help(name, capsys):
    with pytest.raises(SystemExit) as ending:
        main([name, "--help"])
    assert ending.value.code == 0 and capsys.readouterr().out.startswith("usage: ")


@pytest.mark.parametrize(
    "argv", [[], ["chekc"], ["check", "--profile"], ["check", "--n-trials", "0"], ["run", "x"]]
)
def test_bad_usage_exits_with_2(argv, capsys):
    with pytest.raises(SystemExit) as ending:
        sys.exit(main(argv))
    assert ending.value.code == 2 and "error: " in capsys.readouterr().err


@pytest.mark.parametrize("model", [["MODEL"], ["--model-path", "MODEL"]])
def test_serve_takes_the_model_first_or_by_flag(model, monkeypatch):
    calls = []
    monkeypatch.setattr(launch_server, "main", calls.append)
    assert main(["serve", *model, "--port", "1"]) == 0 and calls == [
        ["--model-path", "MODEL", "--port", "1"]
    ]


@pytest.mark.slow
def test_the_demo_says_why_a_server_did_not_start(command, tmp_path):
    status, output = command("demo", "--model-path", tmp_path, "--device", "cpu")
    assert status == 2 and "the server did not start" in output and "config.json" in output


@pytest.mark.slow
def test_the_demo_shows_a_difference_only_without_the_flag(command, checkpoint):
    before = set(psutil.Process().children(recursive=True))
    status, output = command(
        "demo", "--model-path", checkpoint("llama"), "--device", "cpu", "--max-new-tokens", 12
    )
    assert (
        status == 0
        and sections(output)[1::2] == ["IDENTICAL"] * 2
        and "DIFFERENT" in sections(output)[::2]
    )
    assert set(psutil.Process().children(recursive=True)) <= before


@pytest.mark.slow
@pytest.mark.parametrize("name", ["v32", "v4"])
def test_the_demo_serves_the_random_model_that_is_named(command, checkpoint, name):
    flags = ["--random-model", name, "--device", "cpu", "--max-new-tokens", 4]
    status, output = command("demo", "--model-path", checkpoint("llama"), *flags)
    assert status == 0 and sections(output)[1::2] == ["IDENTICAL"] * 2
    assert f"A small Deepseek{name.upper()}ForCausalLM" in output


@pytest.mark.slow
def test_the_demo_fails_if_the_flag_does_nothing(command, checkpoint, monkeypatch):
    monkeypatch.setattr(demo, "FLAG", "--trust-remote-code")
    status, output = command(
        "demo", "--model-path", checkpoint("llama"), "--device", "cpu", "--max-new-tokens", 12
    )
    assert status == 1 and "FAILED" in output


@pytest.mark.slow
@pytest.mark.skipif(
    not shutil.which("git") or not (ROOT / ".git").exists(), reason="needs a git checkout"
)
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_demo_runs_when_installed_outside_the_checkout(source, tmp_path):
    """The dependencies are this environment's. The git URL gives the last commit."""
    pip = [sys.executable, "-m", "pip", "--quiet"]
    target = tmp_path / "installed"
    package = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT], check=True)
        (package,) = tmp_path.glob("*.whl")
    subprocess.run([*pip, "install", "--no-deps", "--target", target, package], check=True)
    outside = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(target)}, "text": True}
    for name in ("deepseek_det", "deepseek_det_kernels", "deepseek_det_patches"):
        find = f"import importlib.util; print(importlib.util.find_spec('{name}').origin)"
        assert subprocess.check_output([sys.executable, "-c", find], **outside).startswith(
            str(target)
        )
    output = subprocess.check_output(
        [target / "bin/deepseek-det", "demo", "--max-new-tokens", "8"], **outside
    )
    assert demo.TRAINED in output and sections(output)[1::2] == ["IDENTICAL"] * 2
