"""Ask two small models the same thing alone and in a crowd, without the flag and with it."""

import argparse
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ..config.files import model_folder
from ..errors import RemoteError, StartupError
from ..models.synthetic import CONFIGS, write_checkpoint
from .arguments import positive
from .checker.probe import output_sample
from .checker.prompts import SETTINGS, long_text
from .remote import Remote
from .scored_tokens import ScoredTokens

TRAINED = "HuggingFaceTB/SmolLM2-135M-Instruct"
FLAG = "--enable-deterministic-inference"
QUESTION = "Richard Feynman was"
SAMPLING = {"temperature": 1.0, "top_k": 40, "sampling_seed": 42, "ignore_eos": True}
CROWD = 12
_SMALL = "--max-total-tokens 4096 --max-running-requests 16 --chunked-prefill-size 512"


@contextmanager
def _served(folder: Path, flags: list[str]) -> Iterator[Remote]:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    command = [sys.executable, "-m", "deepseek_det", "serve", str(folder), "--port", str(port)]
    command += [*_SMALL.split(), *flags]
    remote = Remote(f"http://127.0.0.1:{port}")
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        server = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        try:
            while server.poll() is None:
                with suppress(RemoteError):
                    remote.info("model_info")
                    break
                time.sleep(0.1)
            else:
                log.seek(0)
                raise StartupError(
                    "the server did not start:\n" + "".join(log.readlines()[-5:]).rstrip()
                )
            yield remote
        finally:
            server.terminate()
            server.wait()


def _alone_and_in_a_crowd(remote: Remote, tokens: int) -> tuple[ScoredTokens, ScoredTokens]:
    """Ask the question twice. The crowd has other prompts and settings, and leaves one by one."""
    ours = SAMPLING | {"max_new_tokens": tokens}
    (alone,) = remote.generate({"text": QUESTION, "sampling_params": ours, "return_logprob": True})
    remote.flush_cache()
    settings = list(SETTINGS.values())
    texts = [long_text(40 + 12 * place) for place in range(1, CROWD)]
    sampling = [
        settings[i % len(settings)] | {"max_new_tokens": tokens * i // (CROWD - 1)}
        for i in range(1, CROWD)
    ]
    crowd = remote.generate(
        {"text": [*texts, QUESTION], "sampling_params": [*sampling, ours], "return_logprob": True}
    )
    return output_sample(alone), output_sample(crowd[-1])


def _show(alone: ScoredTokens, crowded: ScoredTokens, readable: bool) -> None:
    for label, sample in (("alone", alone), (f"among {CROWD}", crowded)):
        ids = " ".join(map(str, sample.token_ids[:16]))
        print(f"    {label + ':':10}{repr(sample.text) if readable else ids + ' ...'}")
    if alone == crowded:
        print(f"    IDENTICAL: all {len(alone.bits)} tokens, and every bit of their log-probs")
        return
    shared = list(zip(alone.bits, crowded.bits, strict=False))[: alone.first_changed_token(crowded)]
    moved = sum(ours != theirs for ours, theirs in shared)
    print(f"    DIFFERENT: {alone.difference(crowded)}")
    print(f"    {moved} of the {len(shared)} tokens that they share differ in log-prob")


def _compare(folder: Path, options: argparse.Namespace, readable: bool) -> bool:
    """Show both modes, and return whether the flag kept its promise."""
    device = ["--device", options.device] if options.device else []
    for flags in ([], [FLAG]):
        print(f"  {'With' if flags else 'Without'} {FLAG}", flush=True)
        with _served(folder, device + flags) as remote:
            alone, crowded = _alone_and_in_a_crowd(remote, options.max_new_tokens)
        _show(alone, crowded, readable)
    return alone == crowded


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--model-path", "--model", default=TRAINED, help="the trained model; default: %(default)s"
    )
    parser.add_argument(
        "--random-model",
        choices=CONFIGS,
        default="v3",
        metavar="NAME",
        help="the small model with random weights: %(choices)s; default: %(default)s",
    )
    parser.add_argument("--device", choices=("cuda", "cpu"), help="default: cuda if there is one")
    parser.add_argument("--max-new-tokens", type=positive, default=48)


def main(options: argparse.Namespace) -> int:
    # SIGTERM unwinds like Ctrl-C, so that no server is left behind.
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        print(
            f"Each server continues {QUESTION!r} twice, with the same seed: alone, "
            f"then among {CROWD} requests."
        )
        print(f"\n{options.model_path}", flush=True)
        kept = _compare(model_folder(options.model_path, weights=True), options, readable=True)

        config = CONFIGS[options.random_model]
        name = config["architectures"][0]
        print(f"\nA small {name} with random weights; its answers are shown as ids")
        with tempfile.TemporaryDirectory() as folder:
            kept &= _compare(write_checkpoint(Path(folder), config), options, readable=False)
    finally:
        signal.signal(signal.SIGTERM, previous)
    if not kept:
        print("\nFAILED: an answer changed despite the flag.")
        return 1
    print("\nWith the flag, the crowd changed nothing.")
    return 0
