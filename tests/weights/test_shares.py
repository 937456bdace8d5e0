"""A rank reads its own part of a checkpoint and no other, a tensor at a time."""

import weakref
from collections import Counter

import pytest
import torch

from deepseek_det.distributed.layout import Layout
from deepseek_det.models.families import build_decoder, read_config
from deepseek_det.weights.loader import check_weights, load_weights
from deepseek_det.weights.sources import open_checkpoint
from deepseek_det.weights.table import WeightTable
from deepseek_det_kernels.weight_formats import Fp8Weight


def table_of(layout, rank):
    table = WeightTable(torch.bfloat16, torch.device("cpu"), layout.attention(rank))
    table.expert_shard = layout.experts(rank)
    return table


def elements_read(folder, layout, rank):
    config = read_config(folder)
    source = open_checkpoint(folder, config)
    table = table_of(layout, rank)
    build_decoder(config, table)
    counts = Counter()
    held = []
    read = source.read

    def counted(name, shape, index):
        assert not any(earlier() is not None for earlier in held), "the host keeps tensors"
        values = read(name, shape, index)
        held[:] = [weakref.ref(values)]
        counts[name] += values.numel()
        return values

    source.read = counted
    check_weights(table, source)
    load_weights(table, source)
    return counts


@pytest.mark.parametrize("name", ["v3", "gpt-oss-mxfp4"])
def test_the_ranks_between_them_read_each_expert_once(name, checkpoint, capsys):
    whole = elements_read(checkpoint(name), Layout(), 0)
    shares = [elements_read(checkpoint(name), Layout(4, dp=2, ep=2), rank) for rank in range(4)]
    for tensor, count in whole.items():
        parts = [share[tensor] for share in shares]
        if ".experts." in tensor:
            assert sum(parts) == count and max(parts) <= count // 2, tensor
        elif "o_proj" in tensor or "shared_experts" in tensor:
            assert parts == [count // 2] * 4, tensor
    assert "Loading weights: 100%" in capsys.readouterr().err


@pytest.mark.parametrize("shared_is_fp8", [True, False])
def test_routed_experts_stay_fp8_only_if_they_would_on_one_rank(shared_is_fp8, checkpoint):
    config = read_config(checkpoint("v3-fp8"))
    for layout in (Layout(), Layout(2, dp=2, ep=2)):
        table = table_of(layout, 0)
        table.stays_fp8 = lambda name: shared_is_fp8 or "shared" not in name
        mlp = build_decoder(config, table).layers[-1].mlp
        assert isinstance(mlp.experts.gate_up, Fp8Weight) == shared_is_fp8
