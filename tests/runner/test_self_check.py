"""The start-up self-check refuses a machine on which a token's bits follow the size of its step."""

from dataclasses import replace

import pytest
import torch

from deepseek_det import StartupError
from deepseek_det.config.hardware import detect_hardware
from deepseek_det.engine import startup
from deepseek_det.layers.ops import pick_ops, products_by

from ..helpers import small_engine


def start_with(ops, folder, device, monkeypatch, **flags):
    monkeypatch.setattr(startup, "pick_ops", lambda *_: ops)
    small_engine(folder, device, **flags).shutdown()


def test_it_refuses_the_stock_ops(checkpoint, device, monkeypatch):
    folder = checkpoint("llama", num_hidden_layers=1, intermediate_size=16384)
    ops = pick_ops(device, False)
    with pytest.raises(StartupError, match="self-check failed: .* gives other bits"):
        start_with(ops, folder, device, monkeypatch, dtype="float32")


def test_it_sees_one_bit_of_one_logit_and_only_the_flag_makes_that_a_refusal(
    checkpoint, device, monkeypatch
):
    ops = pick_ops(device, deterministic=True)
    folder = checkpoint("v3")

    def matmul(a, b, *arguments, **options):
        out = ops.matmul(a, b, *arguments, **options)
        if out.shape == (1, 520):
            out.view(torch.int32)[0, 7] ^= 1
        return out

    with pytest.raises(StartupError, match="a step of 1 tokens gives other bits"):
        start_with(replace(ops, **products_by(matmul)), folder, device, monkeypatch)
    start_with(
        replace(ops, **products_by(matmul)),
        folder,
        device,
        monkeypatch,
        enable_deterministic_inference=False,
    )


def test_it_sees_a_fault_inside_a_layer(checkpoint, device, monkeypatch):
    ops = pick_ops(device, deterministic=True)

    def combine(mixture):  # a path for few tokens, with one more rounding
        if len(mixture.weights) <= 8:
            mixture = mixture._replace(weights=mixture.weights.bfloat16().float())
        return ops.combine(mixture)

    with pytest.raises(StartupError, match="self-check failed"):
        start_with(
            replace(ops, combine=combine, takes_mixtures=False),
            checkpoint("v3"),
            device,
            monkeypatch,
        )


def test_page_tables_that_leave_no_room_are_named(checkpoint, monkeypatch):
    monkeypatch.setattr(
        startup, "detect_hardware", lambda device: replace(detect_hardware(device), memory=10**8)
    )
    flags = {"max_total_tokens": 4096}
    small_engine(checkpoint("llama"), **flags).shutdown()
    with pytest.raises(StartupError, match="too little memory.*--max-running-requests"):
        small_engine(checkpoint("llama"), max_running_requests=16384, **flags)
