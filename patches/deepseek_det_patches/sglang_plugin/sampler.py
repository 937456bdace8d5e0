"""SGLang's `Sampler.forward` with our draw and log-probs.

SGLang picks one formula for a whole batch: all greedy, unfiltered or filtered. Here a row follows
its own settings, and what is known about the batch only saves work that would change nothing.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from deepseek_det.layers.ops import Ops
from deepseek_det_kernels.cpu.sampling.filters import cutoffs
from deepseek_det_kernels.formats import Cutoffs, DrawSettings

from .arithmetic import SLAB_ROWS, all_logprobs
from .contexts import ContextHashes
from .hooks import Hook, lookup


def _scales(info: Any) -> Tensor:
    return 1 / info.temperatures.view(-1)


def _cutoffs(logits: Tensor, info: Any) -> Cutoffs:
    """A row without a filter gets a cutoff that keeps every token."""
    columns = (logits, _scales(info), info.top_ks, info.top_ps, info.min_ps)
    slabs = [
        cutoffs(*slab)
        for slab in zip(*(column.split(SLAB_ROWS) for column in columns), strict=True)
    ]
    return Cutoffs(*(torch.cat(parts) for parts in zip(*slabs, strict=True)))


def _set_top_logprobs(output: Any, logprobs: Tensor, counts: list[int]) -> None:
    """SGLang rounds logits to 16 bits, so ties are common,
    and `topk` orders them by the batch's largest count.
    """
    most = max(counts)
    values = []
    ids = []
    for slab in logprobs.split(SLAB_ROWS):
        ordered = slab.sort(descending=True, stable=True)
        values += ordered.values[:, :most].clone().unbind()
        ids += ordered.indices[:, :most].clone().unbind()
    output.next_token_top_logprobs_val = [
        row[:count] for row, count in zip(values, counts, strict=True)
    ]
    output.next_token_top_logprobs_idx = [
        row[:count] for row, count in zip(ids, counts, strict=True)
    ]


def count_steadily(original: Hook, penalizers: Any, output_ids: Tensor) -> None:
    """Tell 0.5.12's penalties of each request's last token in the KV cache.

    With overlapped scheduling SGLang tells them of the newest token to have reached the host. That
    is this one for a lone request, but the next one whenever a neighbour's prefill has come between
    two steps.
    """
    if penalizers.batch.enable_overlap:
        tokens = []
        for request in penalizers.batch.reqs:
            index = request.kv_committed_len - 1 - len(request.origin_input_ids)
            tokens.append(request.output_ids[index] if index >= 0 else request.origin_input_ids[-1])
        output_ids = output_ids.new_tensor(tokens)
    original(penalizers, output_ids)


@dataclass(frozen=True)
class SamplerHooks:
    """Replaces SGLang's sampler, with one hook for each of its releases.

    `info` is SGLang's SamplingBatchInfo, where a greedy row has a top-k of 1.
    """

    ops: Ops
    contexts: ContextHashes
    ignores_temperature: bool  # in log-probs: SGLang's SGLANG_RETURN_ORIGINAL_LOGPROB

    def forward_0_5(
        self,
        _: Hook,
        sampler: Any,
        output: Any,
        info: Any,
        return_logprob: bool,
        top_counts: list[int],
        chosen_ids: list[Any],
        positions: Tensor,
    ) -> Tensor:
        logits = sampler._preprocess_logits(output.next_token_logits, info).float()
        filters = info.need_top_k_sampling or info.need_top_p_sampling or info.need_min_p_sampling
        kept = _cutoffs(logits, info) if filters and not info.is_all_greedy else None
        tokens = self._draw(logits, info, info.sampling_seed, positions, kept)
        sampler._sync_token_ids_across_tp(tokens, info)
        if return_logprob:
            logprobs = self._logprobs(logits, info)
            sampler._attach_logprobs_to_output(output, logprobs, [], chosen_ids, info, tokens)
            if any(top_counts):
                _set_top_logprobs(output, logprobs, top_counts)
        return tokens

    def forward_1_0(
        self,
        _: Hook,
        sampler: Any,
        output: Any,
        info: Any,
        return_logprob: bool,
        top_counts: list[int],
        chosen_ids: list[Any],
        positions: Tensor,
    ) -> Tensor:
        logits = output.next_token_logits.float()
        wants_mask = info.sampling_mask_batch_indices is not None
        kept = (
            _cutoffs(logits, info)
            if wants_mask or (info.facts.truncates and not info.facts.all_greedy)
            else None
        )
        tokens = self._draw(logits, info, info.sampling_seeds, positions, kept)
        sampler._sync_token_ids_across_tp(tokens, info)
        if return_logprob:
            logprobs = self._logprobs(logits, info)
            sampler.output_logprob_processor.compute_logprobs(
                logprobs, [], chosen_ids, tokens
            ).write_output_to(output)
            if any(top_counts):
                _set_top_logprobs(output, logprobs, top_counts)
        if wants_mask and kept:
            output.sampling_mask_output = self._mask(sampler, logits, info, tokens, kept)
        return tokens

    def _draw(
        self, logits: Tensor, info: Any, seeds: Tensor, positions: Tensor, kept: Cutoffs | None
    ) -> Tensor:
        # SGLang gives the position of the token before.
        drawn_at = positions[: len(logits)].long() + 1
        hashes = self.contexts.before(drawn_at)
        greedy = (info.top_ks <= 1).int()
        sample_indices = torch.zeros_like(greedy)
        draws = DrawSettings(_scales(info), greedy, seeds.contiguous(), hashes, sample_indices)
        # SGLang cannot fail one row here,
        # and would take our -1 for a token that is still being computed.
        tokens = self.ops.draw(logits, draws, kept).clamp(min=0).long()
        self.contexts.extend(hashes, tokens, drawn_at)
        return tokens

    def _logprobs(self, logits: Tensor, info: Any) -> Tensor:
        scales = _scales(info)
        return all_logprobs(
            self.ops, logits, torch.ones_like(scales) if self.ignores_temperature else scales
        )

    def _mask(self, sampler: Any, logits: Tensor, info: Any, tokens: Tensor, kept: Cutoffs) -> Any:
        """For `return_sampling_mask`: the tokens that each draw chose among."""
        rows = info.sampling_mask_batch_indices
        logits = logits[rows]
        last_logit = kept.logits[rows, None]
        last_id = kept.ids[rows, None]
        ids = torch.arange(logits.shape[1], device=logits.device)
        is_kept = (logits > last_logit) | (logits == last_logit) & (ids <= last_id)
        weights = all_logprobs(self.ops, logits, _scales(info)[rows]).exp() * is_kept
        capture = lookup("layers.sampler._SamplingMaskCapture")(weights, None, None, rows)
        return sampler._build_sampling_mask_output(
            tokens, capture, info.sampling_support_logprobs_capture_indices
        )
