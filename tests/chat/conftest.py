import functools

import pytest

from deepseek_det.tokenizer.tokenizer import Tokenizer

from .chats import Route, write_tokenizer


@pytest.fixture(scope="session")
def route(checkpoint, make_builder, tmp_path_factory):
    """route("added", tool_call_parser="qwen"): see chats.py."""

    @functools.cache
    def make(kind="added", template=None, **flags):
        folder = write_tokenizer(checkpoint("v3"), tmp_path_factory.mktemp(kind), kind)
        return Route(make_builder(Tokenizer(folder)), template, **flags)

    return make
