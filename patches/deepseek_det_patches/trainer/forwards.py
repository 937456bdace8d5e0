"""What stands in for each module's `forward`: the server's layers, on the module's parameters."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn

from deepseek_det.config.model_config import HyperConnectionsConfig
from deepseek_det.config.server_args import ServerArgs
from deepseek_det.errors import StartupError
from deepseek_det.tracing.names import WeightNames
from deepseek_det.tracing.traced_layer import Recording, TracedLayer
from deepseek_det.tracing.tracer import Tracer
from deepseek_det_kernels.formats import HC_COPIES, HiddenState, HyperConnectionWeights

from .backward.gradients import on_device_of
from .backward.head import Targets, scoring_head
from .backward.ops import Embedding, trainer_ops
from .compressed.engram import EngramTables
from .compressed.hyper_connections import as_handed_on, as_taken, hyper_connect
from .compressed.names import module_names
from .compressed.step import CompressedTrainerStep
from .conventions import (
    cache_name,
    check_arguments,
    finished_mask,
    forward_must_checkpoint,
    returns_chosen_keys,
    take_cache,
)
from .live import Shapes, layer_forms
from .numerics import Numerics
from .packed_batch import PackedBatch
from .quantized.quantizer import Allocate, Quantizer
from .self_check import ModulesRun
from .sharding import computing_device
from .step import TrainerStep
from .support import live_tensors, read_model


class Forwards:
    """Making one checks the model, and changes nothing. `ModelPatch` installs `by_module`."""

    def __init__(
        self,
        model: Any,
        attention_backend: str | None,
        dtype: torch.dtype | None,
        context_length: int | None,
        quantizer: Quantizer | None,
    ) -> None:
        self._model = model
        self.quantizer = quantizer
        self._config = read_model(model, quantizer.settings if quantizer else None)
        if quantizer:
            quantizer.check_fits(self._config)
        body = model.model
        config = self._config
        self.takes_cache = not config.hyper_connections
        self._converts = dtype is not None
        self._dtype = dtype or body.embed_tokens.weight.dtype
        self._args = ServerArgs(
            "",
            enable_deterministic_inference=True,
            dtype=str(self._dtype).removeprefix("torch."),
            attention_backend=attention_backend,
            context_length=context_length,
        )
        self.module_names = module_names(model, config)
        self._hands_on = bool(config.hyper_connections and config.hyper_connections.hands_on)
        has_head_gates = config.hyper_connections and not self._hands_on
        self.engram_tables = self._engram_tables()
        self._forms = layer_forms(
            config, self._dtype, quantizer, self.module_names, self.engram_tables
        )
        self._numerics = dict[torch.device, Numerics]()
        if len(body.layers) != config.layers:
            raise StartupError(
                f"the model has {len(body.layers)} layers, but its config gives {config.layers}"
            )
        self._returns_pairs = returns_chosen_keys(body.layers[0])
        table: Shapes = {"weight": (config.vocab_size, config.hidden_size)}
        norm: Shapes = {"weight": (config.hidden_size,)}
        self._needs = {"model.embed_tokens": table, "model.norm": norm, "lm_head": table}
        self._needs |= {
            f"model.layers.{index}": form.needs for index, form in enumerate(self._forms)
        }
        if has_head_gates:
            self._needs["model.hc_head"] = {
                "hc_fn": (HC_COPIES, HC_COPIES * config.hidden_size),
                "hc_base": (HC_COPIES,),
                "hc_scale": (1,),
            }
        for name, needs in self._needs.items():
            live_tensors(model.get_submodule(name), name, needs, None)
        if len(devices := {str(parameter.device) for parameter in model.parameters()}) > 1:
            raise StartupError(
                f"the model is spread over {', '.join(sorted(devices))}; use one device, or FSDP"
            )
        self.numerics()

        forwards: dict[nn.Module, Callable[..., Any]] = {
            body: self._body,
            body.embed_tokens: self._embed,
            body.norm: self._norm,
            model.lm_head: self._head,
        }
        forwards |= {layer: partial(self._layer, index) for index, layer in enumerate(body.layers)}
        if has_head_gates:
            forwards[body.hc_head] = lambda module, copies: copies  # `_norm` reads them
        self.by_module = {module: partial(forward, module) for module, forward in forwards.items()}
        self.modules_run = ModulesRun()
        self._targets: dict[int, Targets] = {}  # by thread
        self.tracer: Tracer | None = None  # while `locate` runs a pass

    def _engram_tables(self) -> EngramTables | None:
        """Open the tables that the engine serves. FP8 ones take half the memory of the masters'."""
        if not self._config.engram:
            return None
        tables = self._model.engram_tables  # now, since saving needs them if their folder goes
        if self.quantizer:
            tables = EngramTables(self.quantizer.folder, self._config)
        tables.read_tokenizer()
        return tables

    @contextmanager
    def scoring(self, targets: Targets) -> Iterator[None]:
        """In the block's one pass, the head gives `scoring_head`'s result in place of logits."""
        thread = threading.get_ident()
        self._targets[thread] = targets
        self.modules_run.names.clear()
        try:
            yield
        finally:
            del self._targets[thread]
        self.modules_run.expect(["model", "lm_head"])  # a wrapper may call past the model's hooks

    def numerics(self, device: torch.device | None = None) -> Numerics:
        """The model may have moved since it was patched."""
        device = device or computing_device(self._model.model.embed_tokens.weight)
        if device not in self._numerics:
            self._numerics[device] = Numerics(self._config, self._args, device)
        return self._numerics[device]

    def as_served(self, name: str, tensor: Tensor, allocate: Allocate | None) -> dict[str, Tensor]:
        """The tensors that an engine needs in place of one of the model's."""
        if self.quantizer and self.quantizer.covers(name):
            return self.quantizer.quantize(name, tensor.to(self._dtype), allocate=allocate).named
        return {name: tensor}

    def direct_logits(self, token_ids: Tensor) -> Tensor:
        """Compute the logits with no code of transformers' between the modules."""
        body = self._model.model
        shape = token_ids.shape[0], token_ids.shape[1]
        packed = PackedBatch(self.numerics(), shape, 0, None, None, token_ids)
        hidden = self._embed(body.embed_tokens, token_ids)
        handed_on: list[Tensor | None] = []
        for index, layer in enumerate(body.layers):
            out = self._compute_layer(index, layer, packed, False, None, hidden, *handed_on)
            hidden, *handed_on = out if self._hands_on else (out,)
        return self._head(self._model.lm_head, self._norm(body.norm, hidden, *handed_on[:1]))

    def _weight(self, module: nn.Module, name: str, x: Tensor) -> Tensor:
        self.modules_run.names.append(name)
        return live_tensors(module, name, self._needs[name], x.device)["weight"]

    def _embed(self, module: nn.Embedding, token_ids: Tensor) -> Tensor:
        weight = self._weight(module, "model.embed_tokens", token_ids)
        self._check_dtype(weight.dtype, "the weights are")
        return Embedding.apply(token_ids, weight, module.padding_idx, self._dtype)

    def _check_dtype(self, dtype: torch.dtype, what: str) -> None:
        if dtype != self._dtype and not self._converts:
            raise StartupError(
                f"{what} {dtype}, but the model was patched in {self._dtype}; "
                "give patch_model the server's dtype"
            )

    def _body(
        self,
        module: Any,
        input_ids: Tensor | None = None,
        attention_mask: Any = None,
        position_ids: Tensor | None = None,
        past_key_values: Any = None,
        inputs_embeds: Tensor | None = None,
        use_cache: bool | None = None,
        **options: Any,
    ) -> Any:
        """Plans the pass, then runs transformers' own loop over the layers."""
        from transformers import DynamicCache

        past_key_values = take_cache(options, past_key_values)
        check_arguments(options)
        given = inputs_embeds if input_ids is None else input_ids
        if given is None or given.dim() != 2 + (input_ids is None):
            raise ValueError(
                "give input_ids [batch, length] or inputs_embeds [batch, length, hidden]"
            )
        if not all(map(self._holds, self._needs)):
            raise StartupError(
                "a module was replaced after patch_model; undo the patch first, and apply it again"
            )
        if options.get("output_attentions", module.config.output_attentions):
            raise ValueError(
                "output_attentions is not supported: the server's attention never holds its weights"
            )
        if options.get("is_causal", getattr(module.config, "is_causal", None)) is False:
            raise ValueError("is_causal=False is not supported")
        if options.get("cu_seq_lens_q") is not None and position_ids is None:
            raise ValueError("packed sequences need position_ids")
        if past_key_values is not None and type(past_key_values) is not DynamicCache:
            raise ValueError(
                f"past_key_values must be a DynamicCache, not a {type(past_key_values).__name__}"
            )
        if not self.takes_cache:
            if past_key_values is not None or input_ids is None:
                raise ValueError(
                    "a patched DeepSeek-V4 or V4.1 takes whole sequences of input_ids, "
                    "and no cache; to generate, use the engine or pass use_cache=False"
                )
            use_cache = False
        if torch.is_autocast_enabled(given.device.type):
            self._check_dtype(torch.get_autocast_dtype(given.device.type), "autocast asks for")
        past = 0 if past_key_values is None else past_key_values.get_seq_length()
        with on_device_of(given):
            shape = given.shape[0], given.shape[1]
            packed = PackedBatch(
                self.numerics(given.device), shape, past, attention_mask, position_ids, input_ids
            )
        self.modules_run.names[:] = ["model"]
        is_sparse = self._config.attention.indexer is not None
        output = type(module).forward(
            module,
            input_ids=input_ids,
            attention_mask=finished_mask(module, is_sparse, given),
            position_ids=position_ids,
            inputs_embeds=inputs_embeds,
            use_cache=use_cache,
            packed=packed,
            **{cache_name(module): past_key_values},
            **options,
        )
        skipped = ["lm_head"] if input_ids is not None else ["lm_head", "model.embed_tokens"]
        self.modules_run.expect(name for name in self._needs if name not in skipped)
        return output

    def _holds(self, name: str) -> bool:
        """Whether the patched module is still in its place,
        perhaps inside torch's checkpointing wrapper.
        """
        module = self._model.get_submodule(name)
        return getattr(module, "_checkpoint_wrapped_module", module) in self.by_module

    def _layer(
        self,
        index: int,
        module: Any,
        hidden_states: Tensor,
        *handed_on: Tensor | None,
        packed: PackedBatch | None = None,
        **options: Any,
    ) -> Any:
        if packed is None:
            raise StartupError(
                "a patched layer runs only inside the patched model.model, whose forward was "
                "replaced or skipped; undo the patch, and apply it last"
            )
        past_key_values = take_cache(options)
        options.pop("input_ids", None)  # `packed` has them
        check_arguments(options)
        reports_router = bool(options.get("output_router_logits"))
        compute = partial(self._compute_layer, index, module, packed, reports_router)
        if forward_must_checkpoint(module):  # without the cache, or it would be filled twice
            out = module._gradient_checkpointing_func(
                partial(compute, None), hidden_states, *handed_on
            )
        else:
            out = compute(past_key_values, hidden_states, *handed_on)
        return (out, None) if self._returns_pairs else out

    def _compute_layer(
        self,
        index: int,
        module: Any,
        packed: PackedBatch,
        reports_router: bool,
        past_key_values: Any,
        hidden_states: Tensor,
        gates: Tensor | None = None,
        entries: Tensor | None = None,
    ) -> Any:
        """Return the hidden states. V4.1's come with the gates and entries that it hands on."""
        self.modules_run.names.append(f"model.layers.{index}")
        form = self._forms[index]
        device = hidden_states.device
        with torch.autocast(device.type, enabled=False), on_device_of(hidden_states):
            tensors = live_tensors(module, f"model.layers.{index}", form.needs, device)
            names = WeightNames() if self.tracer else None
            layer = form.fill(tensors, packed.numerics.keeps_fp8, names)
            if self.tracer and names:
                layer = TracedLayer.of(layer, index, Recording(self.tracer, names, self._config))
            if packed.past and past_key_values is None:
                raise ValueError(
                    "past_key_values cannot be used with gradient checkpointing; call model.eval()"
                )
            spec = layer.cache_spec(self._dtype)
            step: Any = (
                CompressedTrainerStep(packed, spec, self.engram_tables, entries)
                if packed.pages
                else TrainerStep(packed, spec, index, past_key_values)
            )
            state = HiddenState(
                packed.pack(hidden_states).to(self._dtype),
                gates=None if gates is None else packed.pack(as_taken(gates)),
                entries=packed.entries.get(index - 1),
            )
            state = layer.forward(step, state)
            if reports_router and getattr(layer.mlp, "hash_table", None) is None:
                routed, _ = layer.mlp_input.block_input(step.ops, HiddenState(state.residual))
                _report_router_logits(module.mlp, packed.unpack(routed))
            if self._hands_on:
                packed.entries[index] = state.entries
                gates = as_handed_on(packed.unpack(cast(Tensor, state.gates)))
                return packed.unpack(step.ops.join_copies(state)), gates, step.entries
            if layer.mlp_input.copies:
                return packed.unpack(step.ops.join_copies(state))
            pending = cast(Tensor, state.pending)  # these ops leave no Mixture
            return packed.unpack(state.residual) + packed.unpack(pending)

    def _norm(self, module: nn.Module, x: Tensor, gates: Tensor | None = None) -> Tensor:
        weight = self._weight(module, "model.norm", x).to(self._dtype)
        with on_device_of(x):
            if self._config.hyper_connections:
                return self._read_copies(x.to(self._dtype), weight, gates)
            return trainer_ops(x.device.type).rms_norm(
                x.to(self._dtype), weight, self._config.norm_eps
            )

    def _read_copies(self, copies: Tensor, norm: Tensor, gates: Tensor | None) -> Tensor:
        """The server weighs the residual's copies and normalizes their sum in one kernel."""
        mhc = cast(HyperConnectionsConfig, self._config.hyper_connections)
        settings = self._config.norm_eps, mhc.eps, mhc.iterations, mhc.hands_on
        weights = HyperConnectionWeights(None, None, None, norm, *settings)
        if gates is None:
            name = "model.hc_head"
            self.modules_run.names.append(name)
            own = live_tensors(self._model.model.hc_head, name, self._needs[name], copies.device)
            projection, bias, scales = (tensor.float() for tensor in own.values())
            weights = weights._replace(projection=projection, bias=bias, scales=scales)
        else:
            gates = as_taken(gates).flatten(0, 1)
        with torch.autocast(copies.device.type, enabled=False):
            x, _ = hyper_connect(HiddenState(copies.flatten(0, 1), gates=gates), weights)
        return x.unflatten(0, copies.shape[:2])

    def _head(self, module: nn.Module, x: Tensor) -> Tensor:
        weight = self._weight(module, "lm_head", x)
        ops = trainer_ops(x.device.type)
        self._check_dtype(weight.dtype, "the weights are")
        with on_device_of(x):
            if targets := self._targets.get(threading.get_ident()):
                return scoring_head(x.to(self._dtype), weight.to(self._dtype), targets)
            return ops.linear(x.to(self._dtype), weight.to(self._dtype), out_dtype=torch.float32)


def _report_router_logits(mlp: nn.Module, x: Tensor) -> None:
    """Run transformers' own router, whose logits a hook collects for the balancing loss.

    They choose no expert.
    """
    if (router := getattr(mlp, "gate", None) or getattr(mlp, "router", None)) is not None:
        router(x.flatten(0, 1).to(router.weight.dtype))
