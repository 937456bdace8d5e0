"""A GPU that CUDA cannot use stops the server. torch's answers are simulated."""

import pytest
import torch

from deepseek_det.config import hardware
from deepseek_det.errors import StartupError


@pytest.fixture
def old_driver(monkeypatch, tmp_path):
    def init():
        raise RuntimeError(
            "The NVIDIA driver on your system is too old (found version 12080). More"
        )

    (tmp_path / "version").write_text("570.86.15\n")
    monkeypatch.setattr(hardware, "DRIVER_VERSION", tmp_path / "version")
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)  # it asks NVML, not CUDA
    monkeypatch.setattr(torch.cuda, "init", init)


@pytest.mark.parametrize("device", [None, "cuda"])
def test_too_old_a_driver_is_named(old_driver, device):
    with pytest.raises(StartupError, match=r"CUDA 13\.0.* driver 570\.86\.15: .*too old"):
        hardware.detect_hardware(device)


def test_the_cpu_serves_when_it_is_asked_for_or_no_gpu_is_visible(old_driver, monkeypatch):
    assert hardware.detect_hardware("cpu").capability is None
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    assert hardware.detect_hardware().capability is None


def test_a_torch_without_cuda_is_named_where_there_is_a_gpu(monkeypatch, tmp_path):
    (tmp_path / "nvidia0").touch()
    monkeypatch.setattr(hardware, "DEVICE_FILES", tmp_path)
    monkeypatch.setattr(torch.version, "cuda", None)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    with pytest.raises(StartupError, match="is built without CUDA"):
        hardware.detect_hardware()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert hardware.detect_hardware().capability is None
