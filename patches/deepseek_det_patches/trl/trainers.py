"""TRL's trainers with three parts replaced: generation, log-probs, and a check between the two.

They override private methods of TRL's. If a release goes round one, the check fails loudly.
"""

import logging
import os
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest import mock

import torch
import trl
from torch import Tensor, nn

from deepseek_det import Engine
from deepseek_det.errors import StartupError

from ..trainer.compressed.v41_model import DeepseekV41Config
from ..trainer.gap import require_zero_gap
from ..trainer.patch import patch_model, require_equal_numerics, unpatch_model
from ..trainer.scoring import score
from ..trainer.updates import join_gathering, merged_weights
from .rollouts import Rollouts, roll_out, sampling_params
from .samplers import LocalSampler, RemoteSampler, Sampler

logger = logging.getLogger(__name__)

# TRL needs this to load V4.1 from a path. To verl it would mean that the model has remote code.
DeepseekV41Config.auto_map = {}

TESTED_TRL = "1.20."
SAMPLED = "sampling_per_token_logps"  # TRL's name
SAMPLED_AT = "sampled_at_step"
_OTHER_SAMPLER = "the engine makes the rollouts"
_OTHER_ARITHMETIC = "the model must compute as the engine does"
_OTHER_SHARDING = "shard the model with FSDP2"
REFUSED_SETTINGS = {
    "use_vllm": _OTHER_SAMPLER,
    "use_transformers_continuous_batching": _OTHER_SAMPLER,
    "rollout_func": _OTHER_SAMPLER,
    "cast_lm_head_to_fp32": _OTHER_ARITHMETIC,
    "use_liger_kernel": _OTHER_ARITHMETIC,
    "torch_compile": _OTHER_ARITHMETIC,
    "deepspeed": _OTHER_SHARDING,
    "FSDP version 1": _OTHER_SHARDING,
    "FSDP's activation_checkpointing": "use gradient_checkpointing",
}


def _check_settings(settings: dict[str, Any]) -> None:
    for name, reason in REFUSED_SETTINGS.items():
        if settings.get(name):
            raise StartupError(f"{name} is not supported: {reason}")


def _open_sampler(engine: Engine | str, api_key: str | None) -> Sampler:
    if isinstance(engine, str):
        return RemoteSampler(engine, api_key)
    if not isinstance(engine, Engine):
        raise StartupError(f"engine must be an Engine or a URL, not a {type(engine).__name__}")
    return LocalSampler(engine)


def _patch_like(
    server: dict[str, Any], model: nn.Module, quantize_like: str | os.PathLike[str] | None
) -> None:
    unpatch_model(model)
    patch = patch_model(
        model,
        server["attention_backend"],
        dtype=getattr(torch, server["dtype"]),
        context_length=server["context_length"],
        quantize_like=quantize_like,
    )
    try:
        require_equal_numerics(server["fingerprint_parts"], patch.fingerprint_parts)
    except StartupError:
        patch.undo()
        raise


def _freeze_indexers(model: nn.Module) -> None:
    """Indexers get no gradient, and FSDP resumes no trainable weight without optimizer state."""
    for name, parameter in model.named_parameters():
        if ".indexer." in name:
            parameter.requires_grad_(False)


class _EngineTrainer:
    """What GRPO and RLOO share. It comes before TRL's class among the bases."""

    accelerator: Any
    args: Any
    eos_token_ids: list[int]
    is_deepspeed_enabled: bool
    is_fsdp_enabled: bool
    model: nn.Module
    ref_model: nn.Module | None
    state: Any
    temperature: float
    _metrics: dict[str, Any]

    def __init__(
        self,
        model: Any,
        reward_funcs: Any = None,
        args: Any = None,
        *more: Any,
        engine: Engine | str,
        api_key: str | None = None,
        quantize_like: str | os.PathLike[str] | None = None,
        **options: Any,
    ) -> None:
        if not trl.__version__.startswith(TESTED_TRL):
            logger.warning("TRL %s has not been tested; %sx has", trl.__version__, TESTED_TRL)
        _check_settings(options | (vars(args) if args else {}))
        self._sampler = _open_sampler(engine, api_key)
        server = self._sampler.server_info()
        if not (server.get("fingerprint_parts") or {}).get("deterministic"):
            raise StartupError(
                "the engine must be deepseek-det, started with --enable-deterministic-inference"
            )
        self._trl.__init__(model, reward_funcs, args, *more, **options)
        fsdp = self.accelerator.state.fsdp_plugin if self.is_fsdp_enabled else None
        _check_settings(
            {
                "deepspeed": self.is_deepspeed_enabled,
                "FSDP version 1": fsdp and fsdp.fsdp_version != 2,
                "FSDP's activation_checkpointing": fsdp and fsdp.activation_checkpointing,
            }
        )
        self._patch = partial(_patch_like, server, quantize_like=quantize_like)
        self._is_patched = False
        if fsdp:  # the patch waits, since the model reaches its device only when training starts
            _freeze_indexers(self.model)
        else:
            self._patch_models()
        self._served_step: int | None = None
        self._calls = Counter[str]()  # of the engine since that step, by mode
        self._passes: list[Tensor] | None = None

    def _patch_models(self) -> None:
        for own in filter(None, (self.model, self.ref_model)):
            self._patch(own)
        self._is_patched = True

    @property
    def _trl(self) -> Any:
        return super()

    @property
    def _mode(self) -> str:
        return "train" if self.model.training else "eval"

    def train(self, *arguments: Any, **options: Any) -> Any:
        """Afterwards the engine serves the final weights."""
        self._served_step = None  # a checkpoint may be loaded, and the steps count anew
        try:
            result = self._trl.train(*arguments, **options)
            self._send_weights()
        finally:
            self._sampler.disconnect()
        return result

    def _load_from_checkpoint(self, checkpoint: str, *more: Any, **options: Any) -> None:
        # transformers 5.17 reads the saved config with the base class, which refuses V4's.
        with mock.patch("transformers.trainer.PreTrainedConfig", type(self.model.config)):
            self._trl._load_from_checkpoint(checkpoint, *more, **options)
        self._load_experts(checkpoint)

    def _load_best_model(self) -> None:
        self._trl._load_best_model()
        self._load_experts(self.state.best_model_checkpoint)

    def _load_experts(self, checkpoint: str) -> None:
        """Load the experts, which transformers 5.17's Trainer saves one by one, and then skips."""
        model: Any = self.model
        has_stacks = any(name.endswith("experts.down_proj") for name in model.state_dict())
        if has_stacks and not hasattr(model, "peft_config") and not self.is_fsdp_enabled:
            saved = type(model).from_pretrained(checkpoint, dtype=model.dtype)
            model.load_state_dict(saved.state_dict())

    def _send_weights(self) -> None:
        step = self.state.global_step
        if not self._is_patched:
            self._patch_models()
        self.accelerator.wait_for_everyone()
        weights = merged_weights(self.accelerator.unwrap_model(self.model))
        if self.accelerator.is_main_process or not self._sampler.is_shared:
            self._sampler.update(weights, f"step-{step}")
        elif self.is_fsdp_enabled:
            join_gathering(weights)
        self.accelerator.wait_for_everyone()
        self._served_step = step
        self._calls.clear()

    def _roll_out(self, prompts: list[list[int]]) -> Rollouts:
        step = self.state.global_step
        mode = self._mode
        if step != self._served_step:
            started = time.perf_counter()
            self._send_weights()
            self._metrics[mode]["sampling/weight_update_time"].append(time.perf_counter() - started)
        self._calls[mode] += 1
        process = self.accelerator.process_index
        place = f"{self.args.seed} {step} {mode} {self._calls[mode]} {process}"
        params = sampling_params(self.args, self.eos_token_ids)
        return roll_out(self._sampler, prompts, params, self.temperature, place)

    def _get_per_token_logps_and_entropies(
        self,
        model: nn.Module,
        input_ids: Tensor,
        attention_mask: Tensor,
        logits_to_keep: int,
        batch_size: int | None = None,
        compute_entropy: bool = False,
        compute_aux_loss: bool = False,
        **others: Any,
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        if given := [name for name, value in others.items() if value is not None]:
            raise ValueError(f"{given[0]} is not supported: the engine takes text alone")
        size = batch_size or len(input_ids)
        inputs = {"output_router_logits": True} if compute_aux_loss else {}
        parts = [
            score(model, ids, mask, self.temperature, logits_to_keep, compute_entropy, **inputs)
            for ids, mask in zip(input_ids.split(size), attention_mask.split(size), strict=True)
        ]
        logprobs = torch.cat([part.logprobs for part in parts])
        if self._passes is not None:
            self._passes.append(logprobs.detach())
        entropies = torch.cat([part.entropies for part in parts]) if compute_entropy else None
        aux_loss = None
        if compute_aux_loss:
            losses = [part.aux_loss for part in parts if part.aux_loss is not None]
            if not losses:
                raise ValueError("this model has no balancing loss; set router_aux_loss_coef to 0")
            aux_loss = torch.stack(losses).mean()
        return logprobs, entropies, aux_loss

    @contextmanager
    def _noting_passes(self) -> Iterator[list[Tensor]]:
        """The log-probs that TRL computes during the block, in order."""
        self._passes = []
        try:
            yield self._passes
        finally:
            self._passes = None

    def _check_gap(self, batch: dict[str, Any], passes: list[Tensor]) -> None:
        if not passes:
            raise RuntimeError(
                f"TRL {trl.__version__} went round the patch; install TRL {TESTED_TRL}x"
            )
        trained = passes[0]
        sampled = batch[SAMPLED][:, : trained.shape[1]]  # TRL trims each minibatch
        mask = (batch["completion_mask"] * batch.get("tool_mask", 1)).bool()
        sides: dict[str, Any] = {}
        if self.accelerator.num_processes == 1:  # or the others would miss the trace's collectives
            sides = {
                "engine": self._sampler.side,
                "model": self.model,
                "input_ids": torch.cat([batch["prompt_ids"], batch["completion_ids"]], 1),
                "attention_mask": torch.cat([batch["prompt_mask"], batch["completion_mask"]], 1),
            }
        require_zero_gap(sampled, trained, mask, batch["completion_ids"], **sides)
        gap = torch.where(mask, sampled - trained, 0).abs().max()
        self._metrics[self._mode]["sampling/gap"].append(gap.item())

    def _stamped(self, batch: dict[str, Any]) -> dict[str, Any]:
        steps = torch.full((len(batch["completion_ids"]),), self.state.global_step)
        return batch | {SAMPLED_AT: steps}

    def compute_loss(
        self, model: nn.Module, inputs: dict[str, Any], *more: Any, **options: Any
    ) -> Tensor:
        """While the weights are those that sampled, the loss's own log-probs are checked."""
        with self._noting_passes() as passes:
            loss = self._trl.compute_loss(model, inputs, *more, **options)
        if inputs[SAMPLED_AT][0] == self.state.global_step:
            self._check_gap(inputs, passes)
        return loss


class GRPOTrainer(_EngineTrainer, trl.GRPOTrainer):
    """TRL's, with `engine`: a deterministic `Engine`, or a server's URL with its `api_key`."""

    def _generate_single_turn(
        self, prompt_ids: list[list[int]], *unused: Any, **options: Any
    ) -> tuple[list[list[int]], list[list[float]], None]:
        return *self._roll_out(prompt_ids), None

    def _generate_and_score_completions(self, inputs: Any) -> dict[str, Any]:
        batch = self._trl._generate_and_score_completions(inputs)
        if "old_per_token_logps" in batch:  # some will be trained on after the weights have moved
            self._check_gap(batch, [batch["old_per_token_logps"]])
        return self._stamped(batch)


class RLOOTrainer(_EngineTrainer, trl.RLOOTrainer):
    """TRL's, with `engine`: a deterministic `Engine`, or a server's URL with its `api_key`."""

    def _generate_single_turn(
        self, prompt_ids: list[list[int]], *unused: Any, **options: Any
    ) -> list[list[int]]:
        self._rollouts = self._roll_out(prompt_ids)
        return self._rollouts.token_ids

    def _generate_and_score_completions(self, inputs: Any) -> dict[str, Any]:
        with self._noting_passes() as passes:  # the policy's comes before the reference's
            batch = self._trl._generate_and_score_completions(inputs)
        width = batch["completion_ids"].shape[1]
        padded = [row + [0.0] * (width - len(row)) for row in self._rollouts.logprobs]
        batch[SAMPLED] = torch.tensor(padded, dtype=torch.float32, device=self.accelerator.device)
        self._check_gap(batch, passes)
        return self._stamped(batch)
