"""The forms that a step's attention takes on FA3. `fa3_backend.py` chooses and fills them."""

from typing import NamedTuple

import torch
from torch import Tensor

from deepseek_det_kernels.attention.merge import Partial, merge_segments, repeat_queries
from deepseek_det_kernels.formats import Operands
from deepseek_det_kernels.launch import power_of_two

from .fa3_calls import Copier, Pager, Ragged, Segments, Sequences, attend_expanded


def _repeated(operands: Operands, tokens: Tensor) -> Operands:
    q, q_rot = repeat_queries(operands.q, operands.q_rot, tokens)
    return operands._replace(q=q, q_rot=q_rot)


def _broadcast(operands: Operands, tokens: slice | int, times: int) -> Operands:
    """The same queries for each of several segments, without a copy."""
    q = operands.q[tokens]
    q_rot = None
    if operands.q_rot is not None:
        q_rot = operands.q_rot[tokens]
        q_rot = q_rot.expand(times, *q_rot.shape)
    return operands._replace(q=q.expand(times, *q.shape), q_rot=q_rot)


def _slab_output(operands: Operands) -> Tensor:
    """Slabs grow along a prompt. Rounded sizes keep the allocator from caching a block for each."""
    shape = torch.Size((*operands.q.shape[:-1], operands.v.shape[-1]))
    return operands.q.new_empty(power_of_two(shape.numel()))[: shape.numel()].view(shape)


def _merged(
    results: Partial, merges: Tensor, out: Tensor | None, moved: Tensor | None = None
) -> Tensor:
    """The first results are each token's last segment."""
    out = results.out[: len(merges)] if out is None else out
    merge_segments(results, results, merges, out, moved)
    return out


class WholePlan(NamedTuple):
    """One call, in which each sequence has all its keys."""

    pager: Pager
    sequences: Sequences

    def attend(self, operands: Operands) -> Tensor:
        return self.pager.attend(operands, self.sequences, operands.out).out


class DecodePlan(NamedTuple):
    """One call: each token with its last segment, then with each earlier one."""

    pager: Pager
    sequences: Sequences
    tokens: Tensor  # whose query each row has
    merges: Tensor
    moved: Tensor | None = None  # where the rows went, if those of one segment were put together

    def attend(self, operands: Operands) -> Tensor:
        count = len(self.merges)
        if count == 1:
            queries = _broadcast(operands, 0, len(self.tokens))
        else:
            queries = _repeated(operands, self.tokens)
        results = self.pager.attend(queries, self.sequences)
        return _merged(results, self.merges, operands.out, self.moved)


class SplitKvPlan(NamedTuple):
    """The same segments, for so few tokens that FA3 would leave most processors idle."""

    table: Tensor
    blocks: Tensor
    segments: Tensor
    merges: Tensor

    def attend(self, operands: Operands) -> Tensor:
        from deepseek_det_kernels.hopper.split_decode import split_decode

        results = split_decode(operands, self.table, self.blocks, self.segments)
        if len(self.segments) == len(self.merges):
            return results.out
        return _merged(results, self.merges, operands.out)


class LatentDecodePlan(NamedTuple):
    """The same segments, for so few heads that FA3 would mostly compute padding."""

    table: Tensor
    segments: Tensor
    merges: Tensor | None  # None when each token has one segment

    def attend(self, operands: Operands) -> Tensor:
        from deepseek_det_kernels.hopper.decode import decode

        if self.merges is None:
            return decode(operands, self.table, self.segments, operands.out).out
        results = decode(operands, self.table, self.segments)
        return _merged(results, self.merges, operands.out)


class OwnSlab(NamedTuple):
    """Consecutive tokens of one sequence, with the earlier segments that they all have."""

    rows: slice
    earlier: int
    keys: Sequences | Segments
    merges: Tensor

    def queries(self, operands: Operands) -> Operands:
        return _broadcast(operands, self.rows, self.earlier)


class SharedSlab(NamedTuple):
    """Tokens of several runs, each with its own earlier segments."""

    rows: slice
    tokens: Tensor
    keys: Sequences
    merges: Tensor

    def queries(self, operands: Operands) -> Operands:
        return _repeated(operands, self.tokens)


class PrefillPlan(NamedTuple):
    """A causal call for the queries' own segments, then slabs of queries with earlier segments."""

    pager: Pager
    own: Sequences
    slabs: list[OwnSlab | SharedSlab]

    def attend(self, operands: Operands) -> Tensor:
        own = self.pager.attend(operands, self.own, operands.out)
        copier = Copier(operands)
        for slab in self.slabs:
            queries = slab.queries(operands)
            if isinstance(slab.keys, Segments):
                earlier = copier.attend(queries, slab.keys, _slab_output(queries))
            else:
                earlier = self.pager.attend(queries, slab.keys, _slab_output(queries))
            last = Partial(own.out[slab.rows], own.lse[:, slab.rows])
            merge_segments(earlier, last, slab.merges, last.out)
            del queries, earlier  # or two slabs would be held at once
        return own.out


class ExpandedPlan(NamedTuple):
    queries: Ragged
    keys: Ragged

    def attend(self, operands: Operands) -> Tensor:
        return attend_expanded(operands, self.queries, self.keys)
