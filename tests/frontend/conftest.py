from dataclasses import asdict

import pytest

from deepseek_det.engine.messages import Ready
from deepseek_det.frontend.parsing import Parser
from deepseek_det.frontend.tokenizer import Tokenizer
from deepseek_det.server_args import ServerArgs


@pytest.fixture(scope="session")
def tokenizer(checkpoint):
    """One token per byte."""
    return Tokenizer(checkpoint("v3"))


@pytest.fixture(scope="session")
def make_parser(tokenizer):
    def make(tokenizer=tokenizer, pool=10**6, **flags):
        flags = {"enable_deterministic_inference": True, "context_length": 4096} | flags
        return Parser(Ready(asdict(ServerArgs("model", **flags)), "", {}, "", "", 520, [1], pool, 6), tokenizer)

    return make
