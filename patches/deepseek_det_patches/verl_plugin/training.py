"""verl's FSDP2 engine with a patched model. Importing this module puts it in place of verl's."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AutoModelForCausalLM
from verl.utils.device import get_device_id, get_device_name, get_vendor
from verl.utils.fsdp_utils import get_init_weight_context_manager
from verl.utils.tensordict_utils import get_non_tensor_data
from verl.utils.torch_dtypes import PrecisionType
from verl.workers.engine import EngineRegistry, FSDPEngineWithLMHead

from ..trainer.compressed import v41_model  # noqa: F401, so that verl can load V4.1
from ..trainer.patch import patch_model
from ..trainer.scoring import score
from .settings import model_setting, refuse
from .stream import WeightStream

NEEDS_LOGITS = ("calculate_sum_pi_squared", "distillation_use_topk")


# verl prefers an engine that names the vendor to its own, which does not.
@EngineRegistry.register("language_model", ["fsdp", "fsdp2"], get_device_name(), get_vendor())
class PatchedEngine(FSDPEngineWithLMHead):
    def _build_module(self) -> nn.Module:
        """Load the model without verl's own patches, and without its cast of float32 buffers."""
        model = self.model_config
        engine = self.engine_config
        refuse(
            {
                "the patch needs actor.strategy=fsdp2": engine.strategy != "fsdp2",
                "Ulysses sequence parallelism is not supported": self.use_ulysses_sp,
                "model.use_liger would leave a gap": model.use_liger,
                "model.use_fused_kernels would leave a gap": model.use_fused_kernels,
                "qat would leave a gap; use model.override_config.quantize_like": self._qat_enabled,
            }
        )
        is_tied = model.hf_config.tie_word_embeddings
        with get_init_weight_context_manager(not is_tied, self.device_mesh)():
            module = AutoModelForCausalLM.from_pretrained(
                model.local_path,
                config=model.hf_config,
                dtype=PrecisionType.to_dtype(engine.model_dtype or "fp32"),
                attn_implementation="eager",  # it never runs, and needs no library
            )
        if model.enable_gradient_checkpointing:
            module.gradient_checkpointing_enable({"use_reentrant": False})
        return module

    def _build_fsdp_module(self, module: nn.Module) -> nn.Module:
        """Patch after sharding, before which only the first rank holds weights."""
        module = super()._build_fsdp_module(module)
        self._patch = patch_model(
            module,
            model_setting(self.model_config, "attention_backend"),
            dtype=self._autocast_dtype,
            quantize_like=model_setting(self.model_config, "quantize_like"),
        )
        return module

    def _model_output(self, batch: Any) -> dict[str, Tensor]:
        """Score the sequences, packed. Position p holds the log-prob of token p + 1."""
        temperature = batch["temperature"]
        refuse(
            {
                f"{key} is not supported": get_non_tensor_data(batch, key, False)
                for key in NEEDS_LOGITS
            }
        )
        refuse({"a batch must have one temperature": isinstance(temperature, Tensor)})
        with_entropy = get_non_tensor_data(batch, "calculate_entropy", False)
        token_ids = batch["input_ids"]
        scores = score(
            self.module,
            token_ids.values()[None],
            attention_mask=None,
            temperature=temperature,
            last=None,
            with_entropy=with_entropy,
            position_ids=batch["position_ids"].values()[None],
        )

        def by_sequence(row: Tensor) -> Tensor:
            return torch.nested.nested_tensor_from_jagged(
                F.pad(row[0], (0, 1)), token_ids.offsets()
            )

        output = {"log_probs": by_sequence(scores.logprobs)}
        return output | ({"entropy": by_sequence(scores.entropies)} if with_entropy else {})

    def forward_step(
        self, micro_batch: Any, loss_function: Any, forward_only: bool
    ) -> tuple[Tensor, dict[str, Any]]:
        batch = micro_batch.to(get_device_id())
        output = self._model_output(batch)
        loss = torch.ones(())  # what verl reports for a pass without a loss
        metrics: dict[str, Any] = {}
        if loss_function is not None:
            group = self.get_data_parallel_group()
            loss, metrics = loss_function(model_output=output, data=batch, dp_group=group)
        detached = {name: tensor.detach() for name, tensor in output.items()}
        return loss, {"model_output": detached, "loss": loss.item(), "metrics": metrics}

    def get_per_tensor_param(self, **options: Any) -> tuple[WeightStream, None]:
        return WeightStream(self.module, self._patch.fingerprint_parts, get_device_id()), None
