"""Writes what the self-test found as text that an operator can send with a bug."""

import os
import platform
import shutil
import subprocess
from dataclasses import dataclass, field
from itertools import zip_longest

import torch

from ...config.hardware import Hardware
from ...distributed.layout import Layout
from ...version import __version__

SHOWN_VARIABLES = ("NCCL_", "TORCH_NCCL_", "GLOO_", "CUDA_VISIBLE_DEVICES")
LOG_LINES = 60
SAME = "the same bits"
REFERENCE = "ran"


@dataclass
class LayoutResult:
    layout: Layout
    answers: dict[str, list[list[str]]] = field(default_factory=dict)  # by model
    skipped: dict[str, str] = field(default_factory=dict)  # why each of these models cannot run
    timings: list[tuple[str, int, int, float]] = field(default_factory=list)
    failure: str | None = None
    log: str = ""


def verdict(model: str, result: LayoutResult, reference: LayoutResult) -> str:
    """Say how a model's answers compare with one rank's. A fault begins with FAILED."""
    if model in result.skipped:
        return f"skipped: {result.skipped[model]}"
    if model not in result.answers:
        return f"FAILED: no answers, as {result.failure}"
    if result is reference:
        return REFERENCE
    if model not in reference.answers:
        return "FAILED: one rank gave no answers to compare with"
    pairs = zip(result.answers[model], reference.answers[model], strict=True)
    for number, answers in enumerate(pairs):
        for place, (found, expected) in enumerate(zip_longest(*answers)):
            if found != expected:
                return f"FAILED: token {place} of request {number} is {found}, not {expected}"
    return SAME


def _output_of(*command: str) -> str:
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=30).stdout.strip()
    except subprocess.TimeoutExpired:
        return f"{' '.join(command)} did not answer"


def machine(hardware: Hardware) -> list[str]:
    lines = [
        f"deepseek-det {__version__}, Python {platform.python_version()}, {platform.platform()}",
        ", ".join(f"{name} {version}" for name, version in hardware.libraries.items()),
    ]
    if hardware.capability is None:
        lines.append(f"CPU: {hardware.cpu}")
    else:
        lines.append(f"NCCL {'.'.join(map(str, torch.cuda.nccl.version()))}")
    if hardware.capability and shutil.which("nvidia-smi"):
        cards = "--query-gpu=index,name,memory.total,driver_version"
        lines.append(_output_of("nvidia-smi", cards, "--format=csv"))
        lines.append(_output_of("nvidia-smi", "topo", "-m"))
    names = sorted(name for name in os.environ if name.startswith(SHOWN_VARIABLES))
    return lines + [f"{name}={os.environ[name]}" for name in names]


def section(result: LayoutResult, verdicts: dict[str, str]) -> list[str]:
    lines = ["", str(result.layout)]
    lines += [f"  {model:16}{text}" for model, text in verdicts.items()]
    for kind, ranks, size, seconds in result.timings:
        received = size * (1 if kind == "broadcast" else ranks - 1)
        lines.append(
            f"  {kind:11}{ranks:3} ranks {size // 1024:6} KiB each {seconds * 1e6:9.0f} us "
            f"{received / seconds / 1e9:8.2f} GB/s into a rank"
        )
    if result.failure:
        lines.append(f"  FAILED: {result.failure}. The end of the ranks' log:")
        lines += [f"    {line}" for line in result.log.splitlines()[-LOG_LINES:]]
    return lines
