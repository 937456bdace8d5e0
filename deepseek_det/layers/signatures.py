"""How the operations of `Ops` are called. The kernel of the same name documents each one."""

from typing import Any, Protocol

import torch
from torch import Tensor

from deepseek_det_kernels.formats import (
    Activation,
    Cutoffs,
    DrawSettings,
    HashRouting,
    IndexOperands,
    Mixture,
    Rotary,
    Routes,
    Routing,
)

Groups = Any  # picks sorted by expert, in whatever form the same set's `group` returns


class Matmul(Protocol):
    def __call__(
        self,
        a: Tensor,
        b: Tensor,
        bias: Tensor | None = None,
        *,
        out: Tensor | None = None,
        out_dtype: torch.dtype | None = None,
    ) -> Tensor: ...


class Linear(Protocol):
    def __call__(
        self,
        x: Any,  # a tensor, or what the same set's `quantize_for` returns
        weight: Any,
        bias: Tensor | None = None,
        out_dtype: torch.dtype | None = None,
    ) -> Tensor: ...


class Activate(Protocol):
    def __call__(self, gate_up: Tensor, activation: Activation = ...) -> Tensor: ...


class AddRmsNorm(Protocol):
    def __call__(
        self, x: Any, residual: Tensor, weight: Tensor, eps: float
    ) -> tuple[Tensor, Tensor]:
        """x is a tensor or, where the set `takes_mixtures`, a `Mixture`."""


class RopeAndCache(Protocol):
    def __call__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        rotary: Rotary,
        positions: Tensor,
        slots: Tensor,
        k_cache: Tensor,
        v_cache: Tensor,
        v_norm: Tensor | None = None,
        eps: float = 0.0,
    ) -> Tensor: ...


class Route(Protocol):
    def __call__(
        self,
        logits: Tensor,
        bias: Tensor | None,
        routing: Routing,
        hashed: HashRouting | None = None,
    ) -> Routes: ...


class ExpertLinear(Protocol):
    def __call__(
        self,
        x: Any,  # as for `Linear`
        weight: Any,
        groups: Groups,
        activation: Activation | None = None,
        bias: Tensor | None = None,
    ) -> Tensor: ...


class Combine(Protocol):
    def __call__(self, mixture: Mixture, leaves: range | None = None) -> Tensor: ...


class Draw(Protocol):
    def __call__(
        self, logits: Tensor, settings: DrawSettings, cutoffs: Cutoffs | None = None, /
    ) -> Tensor: ...


class ChooseKeys(Protocol):
    def __call__(
        self,
        index: IndexOperands,
        table: Tensor,
        rows: Tensor,
        lengths: Tensor,
        width: int,
        chosen: Tensor,
    ) -> None: ...
