"""Detects the machine. Flag resolution and the fingerprint see only the `Hardware` record."""

import importlib.metadata
import importlib.util
import os
import platform
import re
from dataclasses import dataclass, field, replace
from pathlib import Path

from deepseek_det_kernels.chips import ABILITIES

from ..errors import StartupError

DRIVER_VERSION = Path("/sys/module/nvidia/version")
DEVICE_FILES = Path("/dev")
# Each backend's module, and the distributions that may provide it.
LIBRARIES = {
    "triton": ("triton", ("triton",)),
    "fa3": ("sgl_kernel", ("sglang-kernel", "sgl-kernel")),
    "flashinfer": ("flashinfer", ("flashinfer-python",)),
}


@dataclass(frozen=True)
class Hardware:
    capability: int | None  # 90 for Hopper; None for a CPU
    memory: int  # bytes
    # Versions of torch and of each installed backend.
    libraries: dict[str, str] = field(default_factory=dict)
    cpu: str = ""  # vendor, instruction set and matmul library
    is_emulated: bool = False  # whether a CPU stands in for that GPU and its libraries

    @property
    def has_gpu(self) -> bool:
        return self.capability is not None and not self.is_emulated


# The emulation has the bits of these releases. Its memory is the host's.
EMULATED_HOPPER = Hardware(
    90, 0, {"torch": "2.11.0+cu130", "triton": "3.6.0", "fa3": "0.4.2.post2"}, is_emulated=True
)


def _installed() -> dict[str, str]:
    versions = {}
    for backend, (module, distributions) in LIBRARIES.items():
        found = [
            item.version
            for name in distributions
            for item in importlib.metadata.distributions(name=name)
        ]
        if importlib.util.find_spec(module):
            versions[backend] = found[0] if found else "unknown"
    return versions


def _cpu_vendor() -> str:
    info = Path("/proc/cpuinfo")
    found = (
        re.search(r"(?:vendor_id|CPU implementer)\s*: (\S+)", info.read_text())
        if info.exists()
        else None
    )
    return found[1] if found else platform.machine()


def check_assembler(capability: int) -> None:
    """Refuse a chip that is newer than the ptxas that Triton brings."""
    least = ABILITIES[capability].least_cuda if capability in ABILITIES else None
    if least is None:
        return
    from triton.backends.nvidia.compiler import get_ptxas

    version = get_ptxas(capability).version
    if int(version.partition(".")[0]) < least:
        raise StartupError(
            f"this GPU is SM{capability}, which Triton's ptxas {version} cannot compile for; "
            f"set TRITON_PTXAS_BLACKWELL_PATH to the ptxas of CUDA {least} or newer"
        )


def _check_driver() -> None:
    """Stop if there is a GPU that torch cannot use, since its user does not expect a CPU."""
    import torch

    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if torch.version.cuda is None and not is_hidden and any(DEVICE_FILES.glob("nvidia[0-9]*")):
        raise StartupError(
            f"this machine has an NVIDIA GPU, but torch {torch.__version__} is built without "
            "CUDA. Install a torch with CUDA, or use --device cpu"
        )
    if torch.cuda.is_available() or not torch.cuda.device_count():
        return
    try:
        torch.cuda.init()
    except RuntimeError as error:
        release = f" {DRIVER_VERSION.read_text().strip()}" if DRIVER_VERSION.exists() else ""
        reason = str(error).partition(". ")[0]
        raise StartupError(
            f"torch {torch.__version__} is built for CUDA {torch.version.cuda}, which does not "
            f"start with this machine's NVIDIA driver{release}: {reason}. Update the driver, "
            "install a torch that is built for its CUDA, or use --device cpu"
        ) from error


def _host_memory() -> int:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def emulated_hopper() -> Hardware:
    if not importlib.util.find_spec("numba"):
        raise StartupError(
            "emulating a GPU needs Numba: run pip install '.[emulate]' in deepseek-det's checkout"
        )
    return replace(EMULATED_HOPPER, memory=_host_memory())


def detect_hardware(device: str | None = None) -> Hardware:
    import torch

    from deepseek_det_kernels.cpu.library import description

    if device != "cpu":
        _check_driver()
    libraries = {"torch": str(torch.__version__), **_installed()}
    if device == "cpu" or (device is None and not torch.cuda.is_available()):
        return Hardware(None, _host_memory(), libraries, " ".join([_cpu_vendor(), *description()]))
    if not torch.cuda.is_available():
        raise StartupError("--device cuda: torch finds no CUDA device")
    if torch.version.hip:
        raise StartupError("AMD GPUs are not supported; use --device cpu")
    card = torch.cuda.get_device_properties(torch.cuda.current_device())
    capability = card.major * 10 + card.minor
    if "triton" in libraries:
        check_assembler(capability)
    return Hardware(capability, card.total_memory, libraries)
