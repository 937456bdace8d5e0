"""Engram in a trainer. Its tables are frozen, and stay in the files of a checkpoint.

The published ones take 183 GiB, which is too much for parameters or buffers. Mapped files cost
a machine one copy at most, however many ranks it has. A look-up copies rows and scales them by
powers of two, so the host's bits are those of any device.
"""

from functools import partial
from pathlib import Path
from typing import Any, Self, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from deepseek_det.config.model_config import EngramConfig, ModelConfig
from deepseek_det.layers.ops import pick_ops
from deepseek_det.models.engram import ngram_table, token_classes
from deepseek_det.models.families import build_decoder, checkpoint_source
from deepseek_det.weights.formats import Piece
from deepseek_det.weights.loader import check_weights
from deepseek_det.weights.table import WeightTable
from deepseek_det_kernels.compressed_format import POSITION, TABLE_ROW, Places
from deepseek_det_kernels.formats import HC_COPIES, History, NgramTable, StepTokens

from ..backward.gradients import exactly

HOST = torch.device("cpu")


class EngramTables:
    """One checkpoint's tables, and the token classes that its tokenizer gives."""

    def __init__(self, folder: Path, config: ModelConfig) -> None:
        self._folder = folder
        self._config = config
        table = WeightTable(torch.bfloat16, torch.device("meta"))
        build_decoder(config, table)
        source = checkpoint_source(folder, config)
        check_weights(table, source, sorted(table.frozen))
        self.tensors = {name: source.read(name, (), ()) for name in sorted(table.frozen)}
        self._classes: Tensor | None = None

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def read_tokenizer(self) -> None:
        """Look-ups need the tokenizer, but saving the tables does not."""
        self._classes = token_classes(self._config, self._folder, HOST)

    def named(self, layer: int) -> list[tuple[Tensor, Piece]]:
        """Return a layer's values and then any scales, each with its place in the checkpoint."""
        names = (f"layers.{layer}.engram.embed.{part}" for part in ("weight", "scale"))
        found = ((name, self.tensors[name]) for name in names if name in self.tensors)
        return [(x, Piece(name, tuple(x.shape))) for name, x in found]

    def of_layer(self, layer: int) -> NgramTable:
        values, *scales = (tensor for tensor, _ in self.named(layer))
        engram = cast(EngramConfig, self._config.engram)
        return ngram_table(engram, layer, values, scales[0] if scales else None, HOST)

    def look_up(
        self, table: NgramTable, token_ids: Tensor, places: Places, runs: range, dtype: torch.dtype
    ) -> Tensor:
        """Return the rows of whole sequences' tokens, on the tokens' device."""
        ids = token_ids.cpu()
        rows, positions = places.tokens[:, [TABLE_ROW, POSITION]].cpu().unbind(1)
        slots = torch.arange(len(ids), dtype=torch.int32)
        slot_table = slots.new_zeros(len(places.table), places.longest)
        slot_table[rows, positions] = slots
        tokens = StepTokens(ids, positions, slots, rows)
        history = History(slot_table, ids, drawn=ids[:0])
        look_up = pick_ops(HOST.type, True).look_up_ngrams
        found = look_up(table, cast(Tensor, self._classes), tokens, history, runs, dtype)
        return found.to(token_ids.device, dtype)


def _with_memory(
    eps: float, copies: Tensor, projected: Tensor, q_weight: Tensor, k_weight: Tensor
) -> Tensor:
    hidden = copies.shape[2]
    copies = copies.float()
    keys, value = projected.float().unflatten(1, (-1, hidden)).split([HC_COPIES, 1], 1)
    q = F.rms_norm(copies, (hidden,), eps=eps) * q_weight.float()
    k = F.rms_norm(keys, (hidden,), eps=eps) * k_weight.float()
    scores = (q * k).sum(2, keepdim=True) * hidden**-0.5
    roots = scores.abs().clamp(min=1e-6).sqrt()
    return copies + torch.where(scores < 0, -roots, roots).sigmoid() * value


def add_memory(
    copies: Tensor, projected: Tensor, q_weight: Tensor, k_weight: Tensor, eps: float
) -> Tensor:
    inputs = copies, projected, q_weight, k_weight
    with torch.no_grad():
        out = pick_ops(copies.device.type, True).add_memory(*inputs, eps)
    return exactly([out], partial(_with_memory, eps), *inputs)[0]
