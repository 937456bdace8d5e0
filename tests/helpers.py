"""Comparisons and small drivers that many tests share."""

import contextlib
import os
import random
import signal
import socket
import subprocess
import sys
import sysconfig
import tempfile
import time
import urllib.request
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from deepseek_det import Engine
from deepseek_det.config.server_args import ResolvedArgs
from deepseek_det.sampling.params import SamplingParams
from deepseek_det.scheduler.request import Request

ROOT = Path(__file__).parent.parent


def same_bits(first, second):
    """Compares bytes: == would equate the two zeros and reject NaN."""
    first, second = (
        x.detach().clone(memory_format=torch.contiguous_format) for x in (first, second)
    )
    return torch.equal(first.reshape(-1).view(torch.uint8), second.reshape(-1).view(torch.uint8))


def assert_same_bits(found, expected):
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    if not same_bits(found, expected):
        places = (found.float() != expected.float()).nonzero()
        raise AssertionError(
            f"{len(places)} of {found.numel()} values differ, the first at {places[:1].tolist()}"
        )


def relative_error(found, reference):
    found = found.detach().double().cpu()
    reference = reference.detach().double().cpu()
    assert found.shape == reference.shape
    return ((found - reference).norm() / reference.norm()).item()


def reference_context_hash(tokens):
    """The hash as docs/reference/numerics.md gives it, in Python's integers."""
    total = 0
    for position, token in enumerate(tokens):
        x = (position + 1) * 2**32 + token
        x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
        total += x ^ x >> 31
    return total % 2**64


def random_prompt(length, seed=0, vocab_size=520):
    return random.Random(f"{length} {seed}").choices(range(2, vocab_size), k=length)


def changed(request, **settings):
    """The request with other values for any of its own fields or its sampling parameters."""
    own = {name: settings.pop(name) for name in list(settings) if hasattr(request, name)}
    return replace(request, params=replace(request.params, **settings), **own)


def make_request(number, prompt, max_new_tokens, **settings):
    params = SamplingParams(max_new_tokens=max_new_tokens)
    return changed(Request(number, prompt, params), **settings)


def resolved_args(**flags):
    """For parts of the engine that are tested without a start-up."""
    defaults = {
        "device": "cpu",
        "dtype": "float32",
        "context_length": 2**16,
        "attention_backend": "triton" if flags.get("device") == "cuda" else "torch_native",
        "chunked_prefill_size": -1,
        "max_running_requests": 8,
        "mem_fraction_static": 1.0,
        "disable_cuda_graph": True,
    }
    return ResolvedArgs("unused", **defaults | flags)


def small_engine(folder, device="cpu", **flags):
    """Small enough to share a GPU with other tests. By default, a repeat gets the same answer."""
    defaults = {
        "preferred_sampling_params": {"sampling_seed": 42},
        "enable_deterministic_inference": True,
        "max_total_tokens": 16384,
        "max_running_requests": 32,
        "chunked_prefill_size": 2048,
        "mem_fraction_static": 0.99,
    }
    return Engine(folder, device=device, **defaults | flags)


def scored_output(result):
    """An answer's (log-prob, token) pairs."""
    return [tuple(entry[:2]) for entry in result["meta_info"]["output_token_logprobs"]]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def python_with(folder, *installs, borrowing=False):
    """A new virtual environment's Python, after one `pip install` per list.

    `borrowing` adds this one's packages.
    """
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    if borrowing:
        (next(folder.glob("lib/*/site-packages")) / "borrowed.pth").write_text(
            sysconfig.get_path("purelib")
        )
    for arguments in installs:
        subprocess.run(
            [folder / "bin/pip", "install", "--quiet", "--no-compile", *arguments], check=True
        )
    return folder / "bin/python"


def child_environment():
    """Lets a child process import this checkout, installed or not."""
    paths = [str(ROOT / part) for part in ("", "kernels", "patches")]
    return os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, [*paths, os.environ.get("PYTHONPATH")]))
    }


@dataclass
class Server:
    process: subprocess.Popen
    port: int
    log_path: Path

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    @property
    def log(self):
        return self.log_path.read_text()


@contextlib.contextmanager
def running_server(folder, *flags, device="cpu", program=("-m", "deepseek_det.launch_server")):
    """A real server process on loopback, ready to answer."""
    port = free_port()
    command = [sys.executable, *program, "--model-path", folder, "--device", device]
    with tempfile.NamedTemporaryFile(suffix=".log") as log:
        process = subprocess.Popen(
            list(map(str, [*command, "--port", port, *flags])),
            stdout=log,
            stderr=log,
            env=child_environment(),
            start_new_session=True,
        )
        server = Server(process, port, Path(log.name))
        try:
            deadline = time.monotonic() + 300
            while True:
                assert process.poll() is None and time.monotonic() < deadline, server.log
                with (
                    contextlib.suppress(OSError),
                    urllib.request.urlopen(f"{server.url}/health", timeout=5),
                ):
                    break
                time.sleep(0.1)
            yield server
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
