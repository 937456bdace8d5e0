"""One of two processes of a TRL run: python -m tests.patches.trl_trainers.ranks CHECK ARGUMENTS"""

import sys
from pathlib import Path

import peft
import torch
from accelerate import DistributedType
from accelerate.state import AcceleratorState

from deepseek_det_patches import merged_weights
from deepseek_det_patches.trl import samplers
from tests.helpers import same_bits, small_engine

from .trl_run import logged, make_trainer

FSDP2 = {"fsdp": True, "fsdp_config": {"version": 2}, "bf16": True}


def allow_fsdp_on_a_cpu():
    """accelerate ignores its FSDP plug-in without an accelerator, although torch needs none."""
    original = AcceleratorState.__init__

    def init(self, *arguments, fsdp_plugin=None, **options):
        original(self, *arguments, **options)
        if fsdp_plugin is not None:
            fsdp_plugin.set_mixed_precision("bf16")
            self.fsdp_plugin = fsdp_plugin
        if getattr(self, "fsdp_plugin", None) is not None:
            self.distributed_type = DistributedType.FSDP

    AcceleratorState.__init__ = init


def train(*arguments, resume=None, **settings):
    trainer = make_trainer(*arguments, per_device_train_batch_size=4, **settings)
    trainer.train(resume_from_checkpoint=resume)
    assert trainer.accelerator.num_processes == 2
    assert logged(trainer, "sampling/gap") == [0, 0, 0]
    assert all(logged(trainer, "grad_norm")), trainer.state.log_history
    if "fsdp" in settings:
        shard = next(trainer.model.get_decoder().layers[0].parameters())
        assert shard.to_local().numel() * 2 == shard.numel()
    return trainer


def ddp(output, folder, url):
    train(folder, url, output)


def fsdp_by_url(output, masters, published, url):
    """A sparse FP8 model, with a reference, in many buckets; and the same run, resumed."""
    allow_fsdp_on_a_cpu()
    samplers.BUCKET_BYTES = 2**16
    settings = FSDP2 | {"beta": 0.1, "options": {"quantize_like": published}}
    whole = train(masters, url, output, save_strategy="steps", save_steps=2, **settings)
    assert [kl > 0 for kl in logged(whole, "kl")] == [False, True, True]
    resumed = train(masters, url, output, resume=str(Path(output) / "checkpoint-2"), **settings)
    pairs = zip(merged_weights(whole.model), merged_weights(resumed.model), strict=True)
    assert all([same_bits(first, second) for (_, first), (_, second) in pairs])


def fsdp_with_lora(output, folder):
    """Each process has an engine of its own."""
    allow_fsdp_on_a_cpu()
    lora = peft.LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM")
    with small_engine(folder) as engine:
        # A random tied model repeats one token, and so learns nothing, unless it is heated.
        settings = FSDP2 | {"temperature": 30.0, "learning_rate": 0.01}
        train(folder, engine, output, "RLOO", options={"peft_config": lora}, **settings)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
    torch.distributed.destroy_process_group()
