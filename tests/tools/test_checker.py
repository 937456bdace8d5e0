import math
import re
import socket
import subprocess
import sys

import pytest

from deepseek_det.errors import RemoteError
from deepseek_det.tools import remote
from deepseek_det.tools.checker.modes import MODES
from deepseek_det.tools.checker.prompts import long_text
from deepseek_det.tools.remote import Remote, base_url
from deepseek_det.tools.scored_tokens import ScoredTokens
from tests.helpers import child_environment, running_server
from tests.server.calls import wait_until
from tests.tools.conftest import DETERMINISTIC, SMALL, stub_server

QUICK = ("--n-trials", 4, "--max-new-tokens", 5, "--prefix-lengths", 1, 31, 100, 150)
VERDICTS = {
    "single": ("Total samples: 4, Unique samples: 1\n", 1),
    "prefix": ("Unique samples: 1\n", 4),
    "radix_cache": ("TEST PASSED - Radix cache is consistent!", 1),
    "p_vs_d": ("Token match. Logprobs match:", 10),
    "mixed": ("Unique samples: 1\n", 8),
}


@pytest.fixture(scope="module")
def normal_server(checkpoint):
    with running_server(checkpoint("v3"), *SMALL) as server:
        yield server


def relay(server, change=lambda body, answers: None, flush=200):
    """The server as SGLang would present it, with no fingerprint and the old routes.

    `change` may edit its answers.
    """

    def respond(route, body, headers):
        if route == "/generate":
            answers = Remote(server.url).generate(body)
            change(body, answers)
            return 200, answers if isinstance(body["sampling_params"], list) else answers[0]
        if route == "/flush_cache":
            return flush, b"Cache flushed." if flush == 200 and Remote(
                server.url
            ).flush_cache() else b"busy"
        return (
            (200, {"model_path": "model", "weight_version": "default"})
            if route == "/get_model_info"
            else (404, {})
        )

    return stub_server(respond)


def raise_last_bit(answer, position):
    entry = answer["meta_info"]["output_token_logprobs"][position]
    entry[0] = math.nextafter(entry[0], 0)


@pytest.mark.parametrize("mode", MODES)
def test_a_deterministic_server_passes(command, server, mode):
    status, output = command(
        "check", "--host", "127.0.0.1", "--port", server.port, "--test-mode", mode, *QUICK
    )
    line, times = VERDICTS[mode]
    assert (status, output.count(line)) == (0, times), output


@pytest.mark.parametrize("mode", ["prefix", "radix_cache", "p_vs_d", "mixed"])
def test_a_normal_server_fails_and_the_first_difference_is_named(command, normal_server, mode):
    status, output = command("check", normal_server.url, "--test-mode", mode, *QUICK)
    assert status == 1
    assert re.search(r"First difference: .*: token \d+ (has log-prob|is id)", output)
    assert "without --enable-deterministic-inference" in output


@pytest.mark.parametrize("mode", ["single", "p_vs_d"])
@pytest.mark.parametrize(
    "flags",
    [["--stream"], ["--separate-requests"], ["--temperature", 0.7, "--frequency-penalty", 1]],
    ids=str,
)
def test_every_way_of_asking_passes(command, server, mode, flags):
    status, output = command(
        "check", server.url, "--test-mode", mode, *QUICK, "--return-logprob", *flags
    )
    assert status == 0 and VERDICTS[mode][0] in output, output


@pytest.mark.parametrize("mode", MODES)
def test_a_server_with_only_sglangs_interface_can_be_checked(command, server, mode):
    bodies = []
    with relay(server, lambda body, answers: bodies.append(body)) as url:
        status, output = command("check", url, "--test-mode", mode, *QUICK)
    assert status == 0 and "PASSED" in output, output
    assert "min_p" not in str(bodies) and "logprob_temperature" not in str(bodies)


def test_one_bit_in_one_row_of_one_batch_is_found(command, server):
    with relay(
        server, lambda body, answers: len(answers) == 3 and raise_last_bit(answers[2], 4)
    ) as url:
        status, output = command("check", url, *QUICK)
    assert (
        status == 1
        and "Unique samples: 1" in output
        and "Some logprobs differ across batch sizes!" in output
    )
    assert (
        "1 of 9 comparisons" in output
        and "alone and then as row 2 of a batch of 3: token 4 has log-prob" in output
    )


def test_a_check_that_would_prove_nothing_does_not_pass(command, server, monkeypatch):
    status, output = command("check", server.url, *QUICK, "--n-trials", 1)
    assert status == 2 and "nothing was compared" in output
    with relay(
        server, lambda body, answers: answers[0]["meta_info"].update(cached_tokens=0)
    ) as url:
        status, output = command("check", url, "--test-mode", "radix_cache", *QUICK)
    assert status == 2 and "no token was reused" in output
    with relay(
        server, lambda body, answers: answers[0]["meta_info"].pop("output_token_logprobs")
    ) as url:
        status, output = command("check", url, *QUICK)
    assert status == 2 and "5 tokens came with 0 log-probs" in output
    monkeypatch.setattr(remote, "FLUSH_SECONDS", 0.05)
    with relay(server, flush=400) as url:
        assert command("check", url, "--test-mode", "radix_cache", *QUICK)[0] == 2
        status, output = command("check", url, "--test-mode", "prefix", *QUICK)
    assert status == 0 and output.count("its cache is not flushed") == 1


def test_a_refusal_or_a_missing_server_is_one_line(command, server):
    status, output = command("check", server.url, "--max-new-tokens", 10**6)
    assert status == 2 and "answered 400" in output and "max_new_tokens" in output
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        status, output = command("check", f"127.0.0.1:{silent.getsockname()[1]}")
    assert status == 2 and output.startswith("error: no answer from") and output.count("\n") == 1


def test_the_module_runs_without_torch(server):
    arguments = [
        "-X",
        "importtime",
        "-m",
        "deepseek_det.test.test_deterministic",
        server.url,
        *map(str, QUICK),
    ]
    result = subprocess.run(
        [sys.executable, *arguments], capture_output=True, text=True, env=child_environment()
    )
    assert result.returncode == 0 and "Unique samples: 1" in result.stdout
    assert re.search(r"\| +argparse$", result.stderr, re.M) and not re.search(
        r"\| +torch$", result.stderr, re.M
    )


@pytest.mark.slow
def test_a_server_with_a_key_and_no_tokenizer_can_be_checked(command, checkpoint):
    with running_server(
        checkpoint("v3"), *DETERMINISTIC, "--skip-tokenizer-init", "--api-key", "k"
    ) as keyed:
        assert "answered 401" in command("check", keyed.url, *QUICK)[1]
        assert (
            command("check", keyed.url, "--api-key", "k", "--test-mode", "prefix", *QUICK)[0] == 0
        )


@pytest.mark.slow
def test_replicas_agree_whatever_their_scheduling_streaming_and_seeds(command, server, checkpoint):
    flags = ("--chunked-prefill-size", 41, "--disable-radix-cache", "--random-seed", 2)
    flags += ("--independent-samples", "--incremental-streaming-output")
    with running_server(checkpoint("v3"), *DETERMINISTIC, *flags) as other:
        for mode in ("single", "p_vs_d", "mixed"):
            asking = ("--test-mode", mode, "--temperature", 1, "--stream", *QUICK)
            status, output = command("check", server.url, other.url, *asking)
            assert status == 0 and f"Replica {other.url} agrees with {server.url}" in output
        body = {"text": ["a", "bc"], "sampling_params": {"temperature": 0, "max_new_tokens": 30}}
        whole, streamed = (Remote(other.url).generate(body | {"stream": s}) for s in (False, True))
    assert [answer["text"] for answer in streamed] == [answer["text"] for answer in whole]


@pytest.mark.parametrize(
    ("second", "status", "message"),
    [
        ({}, 1, "both have --random-seed 42"),
        ({"random_seed": 1}, 0, "agrees"),
        ({"preferred_sampling_params": {"sampling_seed": 42}}, 0, "agrees"),
        (
            {"preferred_sampling_params": {"sampling_seed": 42}, "independent_samples": True},
            1,
            "both have --random-seed 42",
        ),
        ({"random_seed": 1, "weights_digest": "sha256:0"}, 1, "the weights' digest is"),
    ],
)
def test_replicas_that_would_share_samples_fail(command, server, second, status, message):
    real = Remote(server.url)
    wait_until(lambda: real.info("model_info")["weights_digest"])

    def respond(route, body, headers):
        if route.endswith("_info"):
            return 200, real.info(route[1:]) | second
        return 200, real.post(route, body)

    with stub_server(respond) as url:
        found, output = command("check", server.url, url, *QUICK)
    assert found == status and message in output, output


def test_a_replica_with_another_fingerprint_is_named_with_the_part_that_differs(
    command, server, normal_server
):
    status, output = command(
        "check", server.url, server.url, normal_server.url, *QUICK, "--n-trials", 1
    )
    assert (
        status == 1
        and f"Replica {server.url} agrees" in output
        and f"Replica {normal_server.url} DIFFERS" in output
    )
    assert "deterministic: True, then False" in output


def test_a_replica_that_repeats_itself_with_other_bits_is_named(command, server):
    with (
        relay(server) as first,
        relay(server, lambda _, answers: [raise_last_bit(a, 2) for a in answers]) as second,
    ):
        status, output = command("check", first, second, *QUICK)
    assert status == 1 and output.count("PASSED") == 2
    assert f"Replica {second} DIFFERS from {first}\n  the prompt: token 2 has log-prob" in output


def test_samples_are_compared_by_bits():
    assert (
        ScoredTokens.of([(0.0, 5)]).difference(ScoredTokens.of([(-0.0, 5)]))
        == "token 0 has log-prob 0.0, then -0.0"
    )
    assert (
        ScoredTokens.of([(math.nan, 5), (None, 6)]).difference(
            ScoredTokens.of([(math.nan, 5), (None, 6)])
        )
        is None
    )
    assert (
        ScoredTokens.of([(-1, 5), (-1, 6)]).difference(ScoredTokens.of([(-1, 5), (-2, 7)]))
        == "token 1 is id 6, then id 7"
    )
    assert (
        ScoredTokens.of([(-1, 5), (-1, 6)]).difference(ScoredTokens.of([(-1, 5)]))
        == "it has 2 tokens, then 1"
    )


def test_the_prompts_are_prefixes_of_one_text():
    assert len(long_text(4097)) == 4097 and long_text(4097).startswith(long_text(511))


def test_addresses_are_read_as_people_type_them():
    assert base_url("localhost", 30000) == "http://localhost:30000"
    assert base_url("http://127.0.0.1", 1) == base_url("127.0.0.1:1/", 2) == "http://127.0.0.1:1"
    assert base_url("::1", 5) == base_url("[::1]:5") == "http://[::1]:5"
    assert base_url("https://example.test/a/") == "https://example.test/a"
    for address in ("ftp://example.test", "example.test:port", ""):
        with pytest.raises(RemoteError, match="is not a server's address"):
            base_url(address)
