"""The files of digests. Each kind of machine has one."""

import json
import re
from pathlib import Path

from deepseek_det.config.fingerprint import fingerprint_parts
from deepseek_det.config.hardware import detect_hardware
from deepseek_det.config.resolution import resolve
from deepseek_det.config.server_args import ServerArgs
from deepseek_det.models.families import parse_config
from deepseek_det.tools.digests import command
from deepseek_det.tools.digests.measure import WIDE


def device_of(backend):
    return "cpu" if backend == "torch_native" else "cuda"


def folder_of(backend):
    """A GPU's digests ship with the package, for `deepseek-det digests`."""
    return Path(__file__).parent if backend == "torch_native" else command.FOLDER


def file_name(backend):
    """The fingerprint's parts that belong to the machine.

    Raises StartupError if the backend cannot run here.
    """
    config = parse_config(WIDE["v2-lite-heads"])
    hardware = detect_hardware(device_of(backend))
    args, _ = resolve(ServerArgs("unused", attention_backend=backend), config, hardware)
    parts = fingerprint_parts(args, config, hardware)
    words = [
        backend,
        parts["processor"],
        *(name + version for name, version in sorted(parts["libraries"].items())),
    ]
    return re.sub(r"[^\w.+]", "-", " ".join(words)) + ".json"


def recorded(path):
    return json.loads(path.read_text()) if path.exists() else {}


def breaks_the_promise(found, before):
    return found != before and found | {"answers": before.get("answers")} == before
