"""Check that this machine's cards give one card's bits in every layout, and time their links.

It runs a small model of each family, with random weights, and downloads nothing.
"""

import argparse
import json
import os
import signal
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import TextIO

import torch

from ...config.hardware import detect_hardware
from ...config.server_args import ServerArgs
from ...distributed.layout import Layout
from ...distributed.processes import spawn
from ...errors import StartupError
from ...models.families import read_config
from ...models.sizing import rank_size
from ...models.synthetic import CONFIGS, write_checkpoint
from ..arguments import positive
from . import report
from .models import layouts, one_of_each_family, widened
from .ranks import MODULE
from .report import LayoutResult

MOST_RANKS = 16
# For each attention group. They cut the longer prompts, and leave few graphs to capture.
CHUNK = 48
RUNNING = 4


def _flags(folder: Path, layout: Layout, device: str) -> ServerArgs:
    return ServerArgs(
        str(folder),
        device=device,
        enable_deterministic_inference=True,
        tp_size=layout.tp,
        dp_size=layout.dp,
        enable_dp_attention=layout.dp > 1,
        ep_size=layout.ep,
        context_length=256,
        max_total_tokens=4096,
        chunked_prefill_size=CHUNK * layout.dp,
        max_running_requests=RUNNING * layout.dp,
    )


def _run_ranks(arguments: list[str], log: Path, timeout: int) -> str | None:
    """Run a layout's processes to their end. Returns what went wrong, if anything."""
    with log.open("w") as file:
        options = {"stdin": subprocess.DEVNULL, "stdout": file, "stderr": file}
        variables = {"NCCL_DEBUG": "WARN"}
        process = spawn(
            MODULE, *arguments, environment=variables, start_new_session=True, **options
        )
    try:
        status = process.wait(timeout)
    except subprocess.TimeoutExpired:
        return f"the ranks had not finished within --timeout {timeout} s"
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    return f"rank 0 ended with status {status}" if status else None


def _run_layout(layout: Layout, folders: list[Path], device: str, timeout: int) -> LayoutResult:
    result = LayoutResult(layout)
    for folder in folders:
        try:
            rank_size(read_config(folder), layout)
        except StartupError as error:
            result.skipped[folder.name] = str(error)
    running = [folder for folder in folders if folder.name not in result.skipped]
    if not running:
        return result
    with tempfile.TemporaryDirectory() as scratch:
        findings = Path(scratch, "findings.jsonl")
        findings.touch()
        log = Path(scratch, "log")
        flags = json.dumps(dict(_flags(running[0], layout, device)))
        result.failure = _run_ranks(["0", flags, *map(str, [findings, *running])], log, timeout)
        result.log = log.read_text(errors="replace")
        for line in findings.read_text().split("\n")[:-1]:  # a crash may have cut the last line
            finding = json.loads(line)
            if "model" in finding:
                result.answers[finding["model"]] = finding["answers"]
            else:
                result.timings.append(finding["collective"])
    return result


def _say(lines: list[str], file: TextIO) -> None:
    for stream in (None, file):
        print(*lines, sep="\n", file=stream, flush=True)


def _run_all(options: argparse.Namespace, ranks: int, device: str, file: TextIO) -> int:
    """Report on each layout as it ends. Returns how many of them failed."""
    names = list(dict.fromkeys(options.models or one_of_each_family()))
    results: list[LayoutResult] = []
    failed = 0
    with tempfile.TemporaryDirectory() as scratch:
        folders = [
            write_checkpoint(Path(scratch, name), widened(CONFIGS[name], ranks)) for name in names
        ]
        for layout in layouts(ranks):
            result = _run_layout(layout, folders, device, options.timeout)
            results.append(result)
            verdicts = {name: report.verdict(name, result, results[0]) for name in names}
            _say(report.section(result, verdicts), file)
            has_wrong_answers = any(text.startswith("FAILED") for text in verdicts.values())
            failed += bool(result.failure or has_wrong_answers)
    return failed


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", choices=("cuda", "cpu"), help="default: cuda if there is one")
    parser.add_argument("--ranks", type=positive, help="default: one for each GPU, and at least 2")
    parser.add_argument(
        "--models",
        nargs="+",
        choices=CONFIGS,
        metavar="NAME",
        help="any of %(choices)s; default: one of each family",
    )
    parser.add_argument("--report", type=Path, default="selftest.txt", help="default: %(default)s")
    parser.add_argument(
        "--timeout", type=positive, default=1800, help="seconds for a layout; default: %(default)s"
    )


def main(options: argparse.Namespace) -> int:
    hardware = detect_hardware(options.device)
    device = "cuda" if hardware.capability else "cpu"
    ranks = options.ranks or max(torch.cuda.device_count() if device == "cuda" else 0, 2)
    if not 2 <= ranks <= MOST_RANKS:
        raise StartupError(f"--ranks must be from 2 to {MOST_RANKS}")
    # SIGTERM unwinds like Ctrl-C, so that no rank is left behind.
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with options.report.open("w", encoding="utf-8") as file:
            _say(report.machine(hardware), file)
            failed = _run_all(options, ranks, device, file)
            ending = f"FAILED in {failed} layouts" if failed else "PASSED"
            _say(["", f"{ending}. This report is in {options.report}."], file)
    finally:
        signal.signal(signal.SIGTERM, previous)
    return 1 if failed else 0
