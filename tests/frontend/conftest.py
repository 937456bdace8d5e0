import pytest

from deepseek_det.engine.messages import Ready
from deepseek_det.frontend.parsing import Parser
from deepseek_det.frontend.tokenizer import Tokenizer

from ..helpers import resolved_args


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
