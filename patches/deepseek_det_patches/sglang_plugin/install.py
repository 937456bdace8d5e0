"""Which of SGLang's functions get which hook, and the checks that they took effect.

The flags are hooked at once, in every process. The model's hooks wait until SGLang turns on its
batch-invariant mode, after it has chosen a GPU and loaded the weights and before it captures
graphs: some of their modules touch the GPU when they are imported.
"""

import logging
import re
from abc import ABC, abstractmethod
from typing import Any

import torch

from deepseek_det.errors import EngineError, StartupError
from deepseek_det.layers.ops import Ops, pick_ops

from . import flags
from .arithmetic import Arithmetic, uncompiled
from .contexts import ContextHashes
from .hooks import Hook, Hooks, lookup
from .sampler import SamplerHooks, count_steadily

logger = logging.getLogger(__name__)

INVARIANT = "batch_invariant_ops.batch_invariant_ops"
NORM = "layers.layernorm.RMSNorm"
BATCH = "managers.schedule_batch.ScheduleBatch"
MODEL = "models.deepseek_v2"
FUSED_MOE = "layers.moe.moe_runner.triton_utils.fused_moe"
PENALTIES = "sampling.penaltylib.orchestrator.BatchedPenalizerOrchestrator"
METHODS = "models.deepseek_common.attention_backend_handler.AttentionBackendRegistry"


class Plugin(ABC):
    """What both releases share."""

    model_defaults: str  # the step in which SGLang picks a backend for the model
    add_rms_norm: str  # the method that RMSNorm calls when it is given a residual

    def __init__(self) -> None:
        self.hooks = Hooks()
        self.is_in_model = False

    @abstractmethod
    def read_flags(self, server_args: Any) -> Any:
        """The flags as far as SGLang has resolved them."""

    @abstractmethod
    def set_backend(self, server_args: Any, backend: str) -> None:
        """Fill in --attention-backend."""

    @abstractmethod
    def own_hooks(self, arithmetic: Arithmetic, sampling: SamplerHooks) -> dict[str, Hook]:
        """The model's hooks that differ between releases."""

    def install(self) -> None:
        self.hooks.add(
            {
                self.model_defaults: self._choose_backend,
                "server_args.ServerArgs.check_server_args": self._check_flags,
                f"{INVARIANT}.enable_batch_invariant_mode": self._enter_model,
            }
        )

    def _choose_backend(self, original: Hook, server_args: Any) -> None:
        given = self.read_flags(server_args)
        backend = flags.attention_backend(given, flags.gpu_capability())
        if given.attention_backend is None:
            self.set_backend(server_args, backend)
            logger.warning("deepseek-det plugin: --attention-backend %s", backend)
        original(server_args)

    def _check_flags(self, original: Hook, server_args: Any) -> None:
        """Again, because SGLang may have changed them, or resolved them before it
        loaded plugins.
        """
        flags.attention_backend(self.read_flags(server_args), flags.gpu_capability())
        original(server_args)

    def _enter_model(self, original: Hook, *args: Any, **kwargs: Any) -> None:
        if self.is_in_model:
            return original(*args, **kwargs)
        device = "cuda" if torch.cuda.is_available() else "cpu"
        self.hooks.add(self._model_hooks(pick_ops(device, deterministic=True)))
        original(*args, **kwargs)  # hands the hooked functions to torch
        self._confirm_arithmetic(device)
        _confirm_mla_is_pinned()
        self.is_in_model = True
        logger.warning(
            "deepseek-det plugin is active: mm, bmm, RMSNorm, log-softmax and sampler; "
            "MLA is pinned"
        )

    def _model_hooks(self, ops: Ops) -> dict[str, Hook]:
        arithmetic = Arithmetic(ops)
        contexts = ContextHashes()
        sampling = SamplerHooks(
            ops, contexts, lookup("layers.sampler.SGLANG_RETURN_ORIGINAL_LOGPROB")
        )
        return {
            f"{INVARIANT}.matmul_persistent": arithmetic.mm,
            f"{INVARIANT}._mm_dtype_compat": arithmetic.mm_to_dtype,
            f"{INVARIANT}.bmm_batch_invariant": arithmetic.bmm,
            f"{INVARIANT}.log_softmax": arithmetic.log_softmax,
            f"{INVARIANT}.rms_norm_batch_invariant": arithmetic.rms_norm,
            self.add_rms_norm: arithmetic.layer_add_rms_norm,
            f"{MODEL}.DeepseekV2AttentionMLA.dispatch_attn_forward_method": _only_mla,
            f"{BATCH}.prepare_for_extend": contexts.join,
            f"{BATCH}.prepare_for_prebuilt": contexts.join,  # a prefill from another server
            "model_executor.model_runner.ModelRunner.sample": contexts.sample,
            **self.own_hooks(arithmetic, sampling),
        }

    @torch.no_grad()
    def _confirm_arithmetic(self, device: str) -> None:
        """Make the calls that a model makes:
        a hook can be in place while torch still holds the old function.
        """
        x = torch.ones(16, 512, dtype=torch.bfloat16, device=device)
        norm = lookup(NORM)(512).to(x)
        self.hooks.confirm(
            f"{INVARIANT}.matmul_persistent", lambda: torch.nn.functional.linear(x, x)
        )
        self.hooks.confirm(
            f"{INVARIANT}._mm_dtype_compat", lambda: torch.mm(x, x.T, out_dtype=torch.float32)
        )
        self.hooks.confirm(
            f"{INVARIANT}.bmm_batch_invariant", lambda: torch.bmm(x[None], x.T[None])
        )
        self.hooks.confirm(f"{INVARIANT}.log_softmax", lambda: x.float().log_softmax(-1))
        self.hooks.confirm(f"{INVARIANT}.rms_norm_batch_invariant", lambda: norm.forward_cuda(x))
        self.hooks.confirm(self.add_rms_norm, lambda: norm.forward_cuda(x, x))


class Plugin05(Plugin):
    model_defaults = "server_args.ServerArgs._handle_model_specific_adjustments"
    add_rms_norm = f"{NORM}.forward_native"

    def read_flags(self, server_args: Any) -> Any:
        return server_args

    def set_backend(self, server_args: Any, backend: str) -> None:
        server_args.attention_backend = backend

    def own_hooks(self, arithmetic: Arithmetic, sampling: SamplerHooks) -> dict[str, Hook]:
        """Besides the sampler, the things that this release still lets the batch decide."""
        sum_experts = lookup(f"{FUSED_MOE}.moe_sum_reduce")
        return {
            "layers.sampler.Sampler.forward": sampling.forward_0_5,
            f"{PENALTIES}.cumulate_output_tokens": count_steadily,
            f"{MODEL}.dsv3_fused_a_gemm": arithmetic.mm,  # 16 tokens or fewer
            # 32 or fewer.
            f"{FUSED_MOE}.moe_sum_reduce_torch_compile": lambda _, *args: sum_experts(*args),
            "layers.moe.topk.grouped_topk": arithmetic.softmax_router,
            "layers.moe.topk.biased_grouped_topk_impl": uncompiled,
        }


class Plugin10(Plugin):
    model_defaults = "arg_groups.model_hook.handle_model_specific_adjustments"
    add_rms_norm = f"{NORM}._batch_invariant_add_rms_norm"

    def read_flags(self, server_args: Any) -> Any:
        return lookup("arg_groups.model_override_base.resolving_view")(server_args)

    def set_backend(self, server_args: Any, backend: str) -> None:
        lookup("arg_groups.overrides.declare_resolution")(
            server_args, "deepseek_det", attention_backend=backend
        )

    def own_hooks(self, arithmetic: Arithmetic, sampling: SamplerHooks) -> dict[str, Hook]:
        return {"layers.sampler.Sampler.forward": sampling.forward_1_0}


def _confirm_mla_is_pinned() -> None:
    """A pinned rule answers without looking at the layer or the batch, so it is given neither."""
    for backend in ("fa3", "triton"):
        try:
            method = lookup(METHODS).get_handler(backend)(None, None).name
        except AttributeError:
            method = "chosen for each batch"
        if method != "MLA":
            raise StartupError(
                "deepseek-det needs AttnForwardMethod pinned to MLA, "
                f"and on {backend} it is {method}"
            )


def _only_mla(original: Hook, layer: Any, forward_batch: Any) -> Any:
    method = original(layer, forward_batch)
    if method.name != "MLA":
        raise EngineError(
            f"deepseek-det needs AttnForwardMethod pinned to MLA, and SGLang chose {method.name}"
        )
    return method


def install() -> None:
    from sglang.version import __version__ as version

    if re.match(r"0\.5\.12\b", version):
        Plugin05().install()
    elif re.match(r"1\.0\b", version):
        Plugin10().install()
    else:
        raise StartupError(f"it supports SGLang 0.5.12 and 1.0, and this is {version}")
