"""One of two FSDP ranks, checked against an unsharded model:
python -m tests.patches.fsdp_rank FOLDER FILE RANK
"""

import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from deepseek_det import StartupError
from deepseek_det_patches import merged_weights, patch_model
from tests.helpers import assert_same_bits, relative_error

from .test_sparse import trained
from .trainers import gradients, load, made_up, rescored


def take_weights(whole, sharded):
    """Mixed precision rounds even the parameters that a server keeps in float32."""
    whole.load_state_dict(dict(merged_weights(sharded)))


def check(folder, rank, mesh, dtype, patch_first):
    batches = [made_up(9, 30), made_up(17)]
    whole = load(folder).train()
    model = load(folder).train()
    patch_model(whole, dtype=dtype)
    if patch_first:
        patch_model(model, dtype=dtype)
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(dtype, torch.float32))
    if not patch_first:
        patch_model(model, dtype=dtype)
        model.gradient_checkpointing_enable()

    take_weights(whole, model)
    each = [trained(gradients(whole, batch)) for batch in batches]
    found = trained(gradients(model, batches[rank]))
    assert found.keys() == each[0].keys()
    for name, shard in found.items():
        assert (
            relative_error(shard.full_tensor(), (each[0][name] + each[1][name]) / 2)
            < 4 * torch.finfo(dtype).eps
        )
    torch.optim.SGD(model.parameters(), lr=1e-3).step()
    take_weights(whole, model)
    assert_same_bits(rescored(model, batches[rank]), rescored(whole, batches[rank]))


def main(folder, meeting, rank):
    options = {"rank": int(rank), "world_size": 2, "timeout": timedelta(seconds=200)}
    dist.init_process_group("gloo", f"file://{meeting}", **options)
    mesh = init_device_mesh("cpu", (2,))
    check(folder, int(rank), mesh, torch.float32, patch_first=True)
    check(folder, int(rank), mesh, torch.bfloat16, patch_first=False)

    model = load(folder)
    patch_model(model)
    fully_shard(next(model.model.layers[1].children()), mesh=mesh)
    with pytest.raises(StartupError, match="whole decoder layers"):
        rescored(model, made_up(4))
    dist.barrier()
    dist.destroy_process_group()
    print("checked")


if __name__ == "__main__":
    main(*sys.argv[1:])
