import functools
import os

import pytest
import torch
from hypothesis import HealthCheck, settings

from deepseek_det.config.files import model_folder
from deepseek_det.engine.messages import Ready
from deepseek_det.generation.builder import RequestBuilder
from deepseek_det.generation.repeats import choose_random_seed
from deepseek_det.models.synthetic import CONFIGS, write_checkpoint
from deepseek_det.tokenizer.tokenizer import Tokenizer

from .helpers import resolved_args

settings.register_profile(
    "seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

if "PYTEST_XDIST_WORKER" in os.environ:  # workers, and the servers that they start, share the cores
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    torch.set_num_threads(int(os.environ["OMP_NUM_THREADS"]))


# With --strict-skips, a test may skip only if it needs a GPU, or for one of these reasons.
EXPECTED_SKIPS = (
    "runs within test_interpreter.py",
    "a CPU has one form",
    "this transformers does not use them by default",
)


def pytest_addoption(parser):
    parser.addoption("--strict-skips", action="store_true", help="fail on an unexpected skip")


def _fail_if_skipped(report, node):
    if report.skipped and node.config.getoption("strict_skips") and not hasattr(report, "wasxfail"):
        reason = report.longrepr[2].removeprefix("Skipped: ")
        if not node.get_closest_marker("gpu") and reason not in EXPECTED_SKIPS:
            report.outcome = "failed"
            report.longrepr = f"unexpected skip: {reason}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _fail_if_skipped((yield), collector)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return _fail_if_skipped((yield), item)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """checkpoint("v3", num_hidden_layers=2): the folder of a small random model.

    Do not write to it.
    """

    @functools.cache
    def named(name):
        return write_checkpoint(tmp_path_factory.mktemp(name), CONFIGS[name])

    def make(name, **changes):
        return (
            write_checkpoint(tmp_path_factory.mktemp(name), CONFIGS[name] | changes)
            if changes
            else named(name)
        )

    return make


@pytest.fixture(scope="session")
def smollm():
    """A trained Llama."""
    return model_folder("HuggingFaceTB/SmolLM2-135M-Instruct", weights=True)


@pytest.fixture(scope="session")
def tokenizer(checkpoint):
    """One token per byte."""
    return Tokenizer(checkpoint("v3"))


@pytest.fixture(scope="session")
def make_builder(tokenizer):
    """The front end's checks, with no engine behind them."""

    def make(tokenizer=tokenizer, pool=10**6, **flags):
        flags = {"enable_deterministic_inference": True, "context_length": 4096} | flags
        ready = Ready(
            args=resolved_args(**flags),
            fingerprint="",
            fingerprint_parts={},
            architecture="",
            model_type="",
            vocab_size=520,
            eos_token_ids=[1],
            max_total_tokens=pool,
            routed_experts_per_token=6,
            has_experts=[True, True],
        )
        return RequestBuilder(ready, tokenizer, choose_random_seed(ready.args), {})

    return make
