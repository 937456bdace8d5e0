import functools

import pytest

from deepseek_det.engine.messages import Ready
from deepseek_det.generation.parsing import Parser
from deepseek_det.tokenizer.tokenizer import Tokenizer

from ..helpers import resolved_args
from .chats import Route, write_tokenizer


@pytest.fixture(scope="session")
def tokenizer(checkpoint):
    """One token per byte."""
    return Tokenizer(checkpoint("v3"))


@pytest.fixture(scope="session")
def make_parser(tokenizer):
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
        )
        return Parser(ready, tokenizer)

    return make


@pytest.fixture(scope="session")
def route(checkpoint, make_parser, tmp_path_factory):
    """route("added", tool_call_parser="qwen"): see chats.py."""

    @functools.cache
    def make(kind="added", template=None, **flags):
        folder = write_tokenizer(checkpoint("v3"), tmp_path_factory.mktemp(kind), kind)
        return Route(make_parser(Tokenizer(folder)), template, **flags)

    return make
