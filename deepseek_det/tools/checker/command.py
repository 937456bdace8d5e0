"""Check that a running server gives the same bits, however it is asked.

Exits with 0 if it does, 1 if something differs or two replicas would hand out the same samples,
and 2 if the check could not be made.
"""

import argparse
from os.path import isdir, isfile
from pathlib import Path

from ...errors import RemoteError
from ...logs import one_line
from ..arguments import positive
from ..remote import base_url
from .modes import MODES
from .probe import ServerProbe
from .replicas import replica_differences, shared_samples

PREFIX_LENGTHS = [1, 511, 2048, 4097]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("urls", nargs="*", metavar="URL", help="servers; several are also compared as replicas")
    add("--host", default="localhost")
    add("--port", type=positive, default=30000)
    add("--test-mode", choices=MODES, default="single")
    add("--n-trials", type=positive, default=50, help="batches, each one larger than the last")
    add("--n-start", type=positive, default=1, help="the size of the first batch")
    add("--temperature", type=float, default=0.0)
    add("--sampling-seed", type=int, default=42)
    add("--max-new-tokens", type=positive, default=100)
    add("--frequency-penalty", type=float, default=0.0)
    add("--presence-penalty", type=float, default=0.0)
    add("--prefix-lengths", type=positive, nargs="+", default=PREFIX_LENGTHS, help="in characters")
    add("--return-logprob", action="store_true", help="unused: log-probs are always compared")
    add("--stream", action="store_true")
    add("--separate-requests", action="store_true", help="send one prompt a request, for a router")
    add("--api-key")
    add("--admin-api-key", help="for /flush_cache; default: the API key")
    add("--timeout", type=positive, default=3600, help="seconds to wait for a reply")
    add("--profile", "--profile-by-stage", action="store_true", help=argparse.SUPPRESS)
    add("--profile-steps", help=argparse.SUPPRESS)


def _check_arguments(args: argparse.Namespace) -> None:
    if args.profile or args.profile_steps:
        raise RemoteError("profiling is not supported")
    for address in args.urls:
        # A folder may share a host's name.
        is_path = isfile(address) or (isdir(address) and any(Path(address).glob("*.jsonl")))
        if is_path or ("://" not in address and address.endswith((".json", ".jsonl"))):
            raise RemoteError(
                f"{address} is a path, and check tests a running server; "
                "to check a transcript, use deepseek-det verify"
            )


def _check_one(probe: ServerProbe) -> bool:
    MODES[probe.args.test_mode](probe)
    if differences := probe.differences():
        print(f"FAILED: {len(differences)} of {probe.comparisons} comparisons differ.")
        print(f"First difference: {one_line(str(differences[0]))}")
        if probe.info.get("enable_deterministic_inference") is False:
            print("This server was started without --enable-deterministic-inference.")
    elif probe.comparisons:
        print(f"PASSED: {probe.comparisons} comparisons, all equal in token ids and log-prob bits.")
    elif len(probe.args.urls) < 2:
        raise RemoteError("no request was made twice, so nothing was compared; raise --n-trials")
    return not differences


def main(args: argparse.Namespace) -> int:
    _check_arguments(args)
    urls = [base_url(url) for url in args.urls] or [base_url(args.host, args.port)]
    probes = [ServerProbe(url, args) for url in urls]
    passed = True
    for probe in probes:
        fingerprint = probe.info.get("fingerprint", "not reported")
        print(one_line(f"Checking {probe.remote.url}, fingerprint {fingerprint}"), flush=True)
        passed &= _check_one(probe)
    first, *others = probes
    for other in others:
        differences = replica_differences(first, other)
        verdict = "DIFFERS from" if differences else "agrees with"
        print(f"Replica {other.remote.url} {verdict} {first.remote.url}")
        for line in differences:
            print(f"  {one_line(line)}")
        passed &= not differences
    for line in shared_samples(probes):
        print(f"FAILED: {one_line(line)}")
        passed = False
    return 0 if passed else 1
