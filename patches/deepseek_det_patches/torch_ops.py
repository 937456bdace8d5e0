"""Batch-invariant products, log-softmax, mean and RMSNorm for a whole process,
through torch's dispatcher.
"""

import math
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from deepseek_det.layers.ops import pick_ops

# Takes torch's own bmm at import, so before any override.
from deepseek_det_kernels.cpu.primitives import tree_sum

from .trainer.backward.gradients import RmsNorm, on_device_of

Operator = Callable[..., Tensor]  # with the arguments of the ATen operator that it stands for

FLOATS = (torch.float32, torch.bfloat16, torch.float16)


def _refusal(what: str, advice: str) -> NotImplementedError:
    return NotImplementedError(
        f"{what} cannot be made batch-invariant; {advice}, or leave batch_invariant() first"
    )


def _require_floats(name: str, *tensors: Tensor) -> None:
    for tensor in tensors:
        if tensor.dtype not in FLOATS:
            raise _refusal(f"{name} of {tensor.dtype}", "use float32, bfloat16 or float16")
        if tensor.device != tensors[0].device:
            raise RuntimeError(
                f"{name}: the operands are on {tensors[0].device} and {tensor.device}"
            )


def _matmul(a: Tensor, b: Tensor, bias: Tensor | None, dtype: torch.dtype | None) -> Tensor:
    _require_floats("a product", a, b)
    try:
        with on_device_of(a):
            return pick_ops(a.device.type, True).matmul(a, b, bias, out_dtype=dtype)
    except ValueError as error:  # torch's own operators raise RuntimeError
        raise RuntimeError(str(error)) from None


def _as_matrices(dims: tuple[int, int], a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    if (a.dim(), b.dim()) != dims:
        raise RuntimeError(
            f"expected operands of {dims[0]} and {dims[1]} dimensions, not {a.dim()} and {b.dim()}"
        )
    return a[None] if a.dim() == 1 else a, b[:, None] if b.dim() == 1 else b


def _product(
    dims: tuple[int, int], a: Tensor, b: Tensor, out_dtype: torch.dtype | None = None
) -> Tensor:
    out = _matmul(*_as_matrices(dims, a, b), None, out_dtype)
    return out.reshape(a.shape[:-1]).clone() if b.dim() == 1 else out


def _added_product(
    dims: tuple[int, int],
    base: Tensor,
    a: Tensor,
    b: Tensor,
    out_dtype: torch.dtype | None = None,
    *,
    beta: float = 1,
    alpha: float = 1,
) -> Tensor:
    """beta * base + alpha * (a @ b) in float32, rounded once."""
    _require_floats("a product", a, base)
    if base.dtype not in (a.dtype, out_dtype):
        raise RuntimeError(f"cannot add {base.dtype} to a product of {a.dtype}")
    if alpha == beta == 1 and b.dim() > 1 and base.shape == b.shape[-1:]:
        return _matmul(*_as_matrices(dims, a, b), base, out_dtype)
    total = _product(dims, a, b, torch.float32)
    base = base.expand(total.shape)
    total = total.mul_(alpha) if alpha else total.zero_()
    if beta:  # otherwise not even a NaN in `base` counts
        total += base.float() * beta
    return total.to(out_dtype or a.dtype)


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """torch's own adds the bias before or after rounding, according to the input's strides."""
    if bias is None or weight.dim() != 2 or bias.dim() > 1:
        out = torch.matmul(x, weight.t())
        return out if bias is None else out + bias
    out = torch.addmm(bias, x.reshape(math.prod(x.shape[:-1]), x.shape[-1]), weight.t())
    return torch.ops.aten._unsafe_view(out, (*x.shape[:-1], len(weight)))


def _log_softmax(x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    _require_floats("log_softmax", x)
    dtype = torch.float32 if half_to_float else x.dtype
    moved = torch.atleast_1d(x).movedim(dim, -1)
    out = x.new_empty(x.shape, dtype=dtype)
    if x.numel():
        rows = moved.reshape(-1, moved.shape[-1])
        with on_device_of(x):
            peak, log_total = pick_ops(x.device.type, True).normalizer(
                rows, rows.new_ones(len(rows)).float()
            )
        result = (rows - peak[:, None]).sub_(log_total[:, None])
        torch.atleast_1d(out).movedim(dim, -1).copy_(result.view(moved.shape))
    return out


def _mean(
    x: Tensor,
    dim: Sequence[int] | None = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
) -> Tensor:
    dtype = dtype or x.dtype
    if not (dtype.is_floating_point or dtype.is_complex):
        raise RuntimeError(f"mean needs a floating-point or complex dtype, not {dtype}")
    if not x.dim():
        return x.to(dtype, copy=True)
    if any(not -x.dim() <= axis < x.dim() for axis in dim or ()):
        raise IndexError(f"mean over dimensions {dim} of a tensor that has {x.dim()}")
    axes = sorted(axis % x.dim() for axis in dim or range(x.dim()))
    rows = (
        x.movedim(axes, list(range(-len(axes), 0)))
        .flatten(-len(axes))
        .to(torch.promote_types(dtype, torch.float32))
    )
    total = tree_sum(rows) if rows.shape[-1] else rows.new_zeros(*rows.shape[:-1], 1)
    shape = [
        1 if axis in axes else size
        for axis, size in enumerate(x.shape)
        if keepdim or axis not in axes
    ]
    return (total.reshape(shape) / rows.shape[-1]).to(dtype).contiguous()


def _mean_into(x: Tensor, *args: Any, dtype: torch.dtype | None = None, out: Tensor) -> Tensor:
    return _into(_mean, x, *args, dtype=dtype or out.dtype, out=out)


def _rms_norm(
    x: Tensor, shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    shape = tuple(shape)
    weight = x.new_ones(shape) if weight is None else weight
    _require_floats("rms_norm", x, weight)
    if not shape or x.shape[-len(shape) :] != shape or weight.shape != shape:
        raise RuntimeError(
            f"rms_norm over {shape} does not fit input {tuple(x.shape)} and weight "
            f"{tuple(weight.shape)}"
        )
    if not x.numel():
        return (x * weight).to(x.dtype)
    eps = torch.finfo(torch.float32).eps if eps is None else eps
    kernel = pick_ops(x.device.type, True).rms_norm
    with on_device_of(x):
        return RmsNorm.apply(kernel, x.flatten(-len(shape)), weight.flatten(), eps).reshape(x.shape)


def _into(function: Operator, *args: Any, out: Tensor, **options: Any) -> Tensor:
    """The `out=` form. The result is made first, so `out` may be one of the inputs."""
    result = function(*args, **options)
    if (out.dtype, out.device) != (result.dtype, result.device):
        raise RuntimeError(
            f"out is {out.dtype} on {out.device}, "
            f"but the result is {result.dtype} on {result.device}"
        )
    return (out if out.shape == result.shape else out.resize_(result.shape)).copy_(result)


def _in_place(function: Operator, base: Tensor, *args: Any, **options: Any) -> Tensor:
    result = function(base, *args, **options)
    if result.shape != base.shape:
        raise RuntimeError(
            f"a result of shape {tuple(result.shape)} does not fit in place in {tuple(base.shape)}"
        )
    return base.copy_(result)


def _refuse(name: str, advice: str, *args: Any, **options: Any) -> Tensor:
    raise _refusal(name, advice)


def _floats_only(function: Operator, name: str) -> Operator:
    """Integer products, which only a CPU has, are exact in any order and stay torch's own."""
    stock = torch.library.get_kernel(f"aten::{name}", "CPU")
    keys = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)

    def kernel(first: Tensor, *args: Any, **options: Any) -> Tensor:
        if first.is_floating_point() or first.is_complex():
            return function(first, *args, **options)
        return stock.call_boxed(keys, first, *args, **options)

    return kernel


def _kernels(key: str) -> Iterator[tuple[str, str, Operator]]:
    """(operator, dispatch key, kernel)"""
    products: dict[str, Operator] = {}
    for name, dims in {"mm": (2, 2), "bmm": (3, 3), "mv": (2, 1), "dot": (1, 1)}.items():
        products[name] = partial(_product, dims)
    for name, dims in {"addmm": (2, 2), "baddbmm": (3, 3), "addmv": (2, 1)}.items():
        products[name] = partial(_added_product, dims)
    for name, function in products.items():
        forms: dict[str, Operator] = {
            name: function,
            f"{name}.out": partial(_into, function),
        }
        if "add" in name:
            forms[f"{name}_"] = partial(_in_place, function)
        if name.endswith("mm") and key == "CUDA":
            forms |= {f"{name}.dtype": function, f"{name}.dtype_out": partial(_into, function)}
        for form, kernel in forms.items():
            yield form, key, _floats_only(kernel, form) if key == "CPU" else kernel
    yield from (
        ("_log_softmax", key, _log_softmax),
        ("_log_softmax.out", key, partial(_into, _log_softmax)),
    )
    yield from (("mean.dim", key, _mean), ("mean.out", key, _mean_into))
    for name in ("addbmm", "addbmm_", "addbmm.out", "_addmm_activation", "_addmm_activation.out"):
        yield name, key, partial(_refuse, name, "use addmm or baddbmm")
    # These two are made of other operators above autograd, so they are replaced there too.
    for level in (key, f"Autograd{key}"):
        yield from (("linear", level, _linear), ("rms_norm", level, _rms_norm))


class _Overrides:
    """The dispatcher is one for the process, so its users are counted."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.users = 0
        self.library: torch.library.Library | None = None

    def add_user(self) -> None:
        with self.lock:
            if not self.users:
                self._install()
            self.users += 1

    def remove_user(self) -> None:
        with self.lock:
            if not self.users:
                raise RuntimeError(
                    "disable_batch_invariant() was called more often than enable_batch_invariant()"
                )
            self.users -= 1
            if not self.users and self.library:
                self.library._destroy()

    def _install(self) -> None:
        kernels = [
            item
            for key in ("CPU", "CUDA")[: 1 + torch.cuda.is_available()]
            for item in _kernels(key)
        ]
        self.library = torch.library.Library("aten", "IMPL")
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
                for name, key, kernel in kernels:
                    self.library.impl(name, kernel, key, allow_override=True)
        except BaseException:
            self.library._destroy()
            raise


_OVERRIDES = _Overrides()


def enable_batch_invariant() -> None:
    """Replace torch's operators in every thread, until a matching `disable_batch_invariant()`."""
    _OVERRIDES.add_user()


def disable_batch_invariant() -> None:
    _OVERRIDES.remove_user()


@contextmanager
def batch_invariant() -> Iterator[None]:
    """Within the block, a row's products, log-softmax,
    mean and RMSNorm do not depend on the rows beside it.
    """
    enable_batch_invariant()
    try:
        yield
    finally:
        disable_batch_invariant()
