import functools

import pytest

from tests.engine.driver import Bench


@pytest.fixture(scope="package")
def bench(checkpoint):
    """bench("v3", "cpu"): a loaded model, which a test must leave as it found it."""
    return functools.cache(lambda name, device="cpu": Bench(checkpoint(name), device))
