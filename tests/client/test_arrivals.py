"""Aborts, pauses and updates reach a request that is still being tokenized or compiled."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait

import psutil
import pytest

from deepseek_det.client import grammar_compiler
from deepseek_det.sampling.grammars import Grammars
from deepseek_det.tokenizer.tokenizer import Tokenizer

from ..helpers import small_engine
from ..server.calls import wait_until

SLOW_GRAMMAR = {"regex": "a?" * 60000}  # it would run into the time limit


@pytest.fixture(scope="module")
def folder(checkpoint):
    return checkpoint("llama", num_hidden_layers=1)


@pytest.fixture(scope="module")
def engine(folder):
    with small_engine(folder) as engine:
        yield engine


@pytest.fixture
def pool():
    with ThreadPoolExecutor(3) as pool:
        yield pool


@pytest.fixture
def tokenizing(engine, pool, monkeypatch):
    """A request that is held in its tokenizer, and what lets it go on."""
    has_begun = threading.Event()
    may_end = threading.Event()
    encode = Tokenizer.encode

    def held(tokenizer, *arguments, **options):
        has_begun.set()
        may_end.wait(60)
        return encode(tokenizer, *arguments, **options)

    monkeypatch.setattr(Tokenizer, "encode", held)
    request = pool.submit(
        engine.generate, ["a"], {"max_new_tokens": 4, "ignore_eos": True}, rid="mine"
    )
    assert has_begun.wait(60)
    yield request, may_end.set
    may_end.set()


def trials():
    children = psutil.Process().children()
    return [child for child in children if "grammar_trial" in " ".join(child.cmdline())]


def pause_and_continue(engine, folder):
    engine.pause_generation()
    engine.continue_generation()


ABORTS = [
    lambda engine, folder: engine.abort_request("mine"),
    lambda engine, folder: engine.abort_request(abort_all=True),
    lambda engine, folder: engine.update_weights_from_disk(folder, abort_all_requests=True),
    pause_and_continue,
]


def is_aborted_unbegun(answer):
    return (answer["meta_info"]["finish_reason"]["type"], answer["output_ids"]) == ("abort", [])


@pytest.mark.parametrize("abort", ABORTS)
def test_an_abort_ends_a_request_and_the_compile_of_its_grammar(engine, folder, pool, abort):
    request = pool.submit(engine.generate, "a", SLOW_GRAMMAR, rid="mine")
    wait_until(trials)
    abort(engine, folder)
    assert is_aborted_unbegun(request.result())
    wait_until(lambda: not trials(), seconds=5)


@pytest.mark.parametrize("abort", ABORTS)
def test_an_abort_reaches_a_request_that_is_being_tokenized(
    engine, folder, pool, tokenizing, abort
):
    request, release = tokenizing
    aborting = pool.submit(abort, engine, folder)
    wait([aborting], 0.3)
    release()
    aborting.result()
    assert is_aborted_unbegun(request.result()[0])


def test_an_abort_of_another_id_spares_it(engine, tokenizing):
    request, release = tokenizing
    engine.abort_request("theirs")
    release()
    assert len(request.result()[0]["output_ids"]) == 4


def test_an_update_comes_after_earlier_requests_and_before_later_ones(
    engine, folder, pool, tokenizing
):
    earlier, release = tokenizing
    old = engine.get_server_info()["weight_version"]
    update = pool.submit(engine.update_weights_from_disk, folder, weight_version="new")
    time.sleep(0.3)
    later = pool.submit(engine.generate, input_ids=[5], sampling_params={"max_new_tokens": 1})
    assert not wait([update, later], 0.3).done
    release()
    answers = [earlier.result()[0], later.result()]
    assert [answer["meta_info"]["weight_version"] for answer in answers] == [old, "new"]


def test_a_stream_that_is_dropped_unread_is_aborted(engine):
    def running():
        return engine.get_server_info()["internal_states"][0]["running"]

    stream = engine.generate("a", {"max_new_tokens": None, "ignore_eos": True}, stream=True)
    wait_until(running)
    del stream
    wait_until(lambda: not running(), seconds=5)


def test_a_grammar_is_compiled_once_while_it_is_needed_and_forgotten_later(folder, monkeypatch):
    compiled = []
    compile_grammar = Grammars._compile

    def noted(grammars, grammar):
        compiled.append(len(grammars._compiled))
        return compile_grammar(grammars, grammar)

    monkeypatch.setattr(Grammars, "_compile", noted)
    monkeypatch.setattr(grammar_compiler, "KEPT_UNUSED", 2)
    words = list("abcdefgh")
    with small_engine(folder) as engine:
        answers = engine.generate(["Go:"] * len(words), [{"regex": word} for word in words])
        assert [answer["text"] for answer in answers] == words and len(compiled) == len(words)
        engine.generate("Go:", {"regex": "z"})
        assert compiled[-1] <= 3
        assert engine.generate("Go:", {"regex": "a"})["text"] == "a"
