"""From logits to tokens and log-probs.

A site's result is a pure function of its logits, its request's settings, and the tokens before
it. Everything here is element-wise, an integer sum or a stable sort; the sums of
floats are in the kernels.
"""

import numpy as np
import torch
from torch import Tensor

from deepseek_det_kernels.formats import Contexts, DrawSettings, Filters, History, Penalties
from deepseek_det_kernels.transfer import Uploader, download

from ..layers.ops import Ops
from .grammars import Masks
from .logprobs import logprobs_at
from .penalties import biased, is_biased, padded, penalty_columns
from .sites import Draws, SampleSites

SORTED_ROWS = 128  # sorted at a time, to bound memory


def _temperatures(sites: SampleSites) -> np.ndarray:
    """Each site's temperature, or 0 where it scores a prompt token."""
    return sites.settings["temperature"] * sites.is_draw


def _scales(temperatures: np.ndarray) -> np.ndarray:
    return 1 / np.where(temperatures > 0, temperatures, 1.0)


def draw_columns(sites: SampleSites, history: History) -> list[np.ndarray]:
    """The columns that `draw_settings` takes."""
    temperatures = _temperatures(sites)
    table_rows = sites.table_rows * sites.is_draw
    width = history.drawn.shape[1]
    return [
        (table_rows * width + sites.positions % width).astype(np.int64).view(np.int32),
        _scales(temperatures),
        temperatures == 0,
        sites.settings["seed"].copy().view(np.int32),
        sites.settings["sample_index"],
        sites.context_hashes.view(np.int32),
        sites.hashed_lengths,
        sites.positions,
        table_rows,
    ]


def draw_settings(
    ops: Ops, history: History, columns: list[Tensor]
) -> tuple[DrawSettings, Tensor, list[Tensor]]:
    """The settings, each draw's cell in `history.drawn`, and any columns beyond `draw_columns`."""
    cells, scales, greedy, seeds, indices, hashes, hashed_lengths, lengths, rows, *others = columns
    contexts = Contexts(hashes.view(torch.int64), hashed_lengths, lengths, rows)
    context_hashes = ops.hash_contexts(contexts, history)
    settings = DrawSettings(scales, greedy, seeds.view(torch.int64), context_hashes, indices)
    return settings, cells.view(torch.int64), others


def keep_draws(history: History, cells: Tensor, token_ids: Tensor) -> None:
    """Leave the draws where the next step reads them."""
    history.drawn.view(-1).scatter_(0, cells, token_ids.clamp(min=0))


def logprob_columns(sites: SampleSites) -> list[np.ndarray]:
    """Each site's scale for log-probs, and the prompt token that it scores, or -1."""
    asked = sites.settings["logprob_temperature"]
    scales = _scales(np.where(asked > 0, asked, _temperatures(sites)))
    return [scales, np.where(sites.is_draw, -1, sites.token_ids)]


def own_ids(token_ids: Tensor, prompt_ids: Tensor) -> Tensor:
    """The token that each site drew or scores, as int64 [sites, 1]."""
    return torch.where(prompt_ids < 0, token_ids.clamp(min=0), prompt_ids)[:, None].long()


def filter_columns(sites: SampleSites, vocab_size: int) -> list[np.ndarray]:
    settings = sites.settings
    top_k = np.where(settings["top_k"] > 0, settings["top_k"], vocab_size)
    return [top_k, settings["top_p"], settings["min_p"]]


def _draw(
    ops: Ops, logits: Tensor, draws: DrawSettings, sites: SampleSites, upload: Uploader
) -> Tensor:
    token_ids = ops.draw(logits, draws)
    if (sites.settings["is_filtered"] & sites.is_draw).any():
        limits = Filters(*upload(*filter_columns(sites, logits.shape[1])))
        ops.redraw(logits, draws, limits, token_ids)
    return token_ids


def _top_ids(logits: Tensor, count: int) -> Tensor:
    """Find the likeliest ids. `topk` leaves ties open, so its keys join the logit and the id."""
    bits = (logits + 0.0).view(torch.int32)
    keys = (bits ^ (bits >> 31 & 0x7FFFFFFF)).long().bitwise_left_shift_(32)
    return keys.sub_(torch.arange(logits.shape[1], device=logits.device)).topk(count).indices


def _logprob_ids(logits: Tensor, own: Tensor, sites: SampleSites, upload: Uploader) -> Tensor:
    columns = [own]
    if top := int(sites.settings["top_logprobs"].max()):
        columns.append(torch.cat([_top_ids(part, top) for part in logits.split(SORTED_ROWS)]))
    if sites.settings["chosen_token_ids"].any():
        (chosen,) = upload(padded([params.chosen_token_ids for params in sites.params], 0))
        columns.append(chosen.long())
    return torch.cat(columns, 1)


def _mask(logits: Tensor, masks: Masks, upload: Uploader) -> None:
    bits, of_sites, places = upload(masks.bits, masks.of_sites, 1 << np.arange(8))
    is_banned = bits[of_sites].view(torch.uint8)[:, :, None] & places.byte() == 0
    logits.masked_fill_(is_banned.flatten(1)[:, : logits.shape[1]], -torch.inf)


def sample(
    ops: Ops,
    logits: Tensor,
    sites: SampleSites,
    history: History,
    masks: Masks | None = None,
) -> Draws:
    """Draw for output sites and score prompt sites.

    `logits` is overwritten. Each draw is also left in `history.drawn`, for the next step to read.
    """
    upload = Uploader(logits.device)
    settings = sites.settings
    has_bias = is_biased(sites)
    is_penalized = settings["is_penalized"] & sites.is_draw
    is_adjusted = has_bias | is_penalized
    wants_plain = (settings["logprob_temperature"] > 0) & (is_adjusted | settings["grammar"])
    plain = None
    if wants_plain.any():
        (plain_rows,) = upload(np.flatnonzero(wants_plain))
        plain = logits[plain_rows]
    if is_penalized.any():
        ops.penalize(logits, Penalties(*upload(*penalty_columns(sites))), history)
    if has_bias.any():
        changed = np.flatnonzero(has_bias)
        (which,) = upload(changed)
        logits[which] = biased(logits[which], sites.take(changed), upload)
    if masks:
        _mask(logits, masks, upload)

    draws, cells, _ = draw_settings(ops, history, upload(*draw_columns(sites, history)))
    token_ids = _draw(ops, logits, draws, sites, upload)
    keep_draws(history, cells, token_ids)
    if not settings["return_logprob"].any():
        return Draws(sites, download(token_ids))

    if plain is not None:
        logits[plain_rows] = plain
    scales, prompt_ids = upload(*logprob_columns(sites))
    ids = _logprob_ids(logits, own_ids(token_ids, prompt_ids), sites, upload)
    logprobs = logprobs_at(ops, logits, scales, ids)
    return Draws(sites, download(token_ids), download(ids), download(logprobs))
