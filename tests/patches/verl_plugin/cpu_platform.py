"""A verl platform for CPUs, named in VERL_USE_EXTERNAL_MODULES. Ray's "GPUs" are only counts."""

import functools

import torch
from verl.plugin.platform.platform_cuda import PlatformCUDA
from verl.plugin.platform.platform_manager import PlatformRegistry


def nothing(*arguments, **options):
    return 0


@PlatformRegistry.register("cpu")
class CpuPlatform(PlatformCUDA):
    device_name = "cpu"
    vendor_name = "cpu"
    device_module = torch.cpu
    set_device = synchronize = set_allocator_settings = empty_cache = nothing

    def is_available(self):
        return True

    def current_device(self):
        return "cpu"

    def communication_backend_name(self):
        return "gloo"


# verl calls these on any device's module.
for name in (
    "empty_cache",
    "memory_allocated",
    "memory_reserved",
    "max_memory_allocated",
    "max_memory_reserved",
):
    setattr(torch.cpu, name, nothing)
torch.Tensor.pin_memory = torch.Tensor.clone  # the reference model is offloaded
torch.cpu.get_rng_state = torch.get_rng_state
torch.cpu.set_rng_state = torch.set_rng_state

_init_process_group = torch.distributed.init_process_group


@functools.wraps(_init_process_group)
def _init_gloo(backend=None, **options):
    """verl asks for "cpu:gloo,cpu:gloo", which torch refuses."""
    return _init_process_group("gloo", **options)


torch.distributed.init_process_group = _init_gloo
