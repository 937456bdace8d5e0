"""Lays out V4.1's Engram layers, and derives the constants of their hashes."""

import itertools
import math
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import cast

import numpy as np
import torch
from tokenizers import Regex, Tokenizer, normalizers
from torch import Tensor

from deepseek_det_kernels.formats import HC_COPIES, NgramTable
from deepseek_det_kernels.weight_formats import MX_RUN

from ..config.model_config import EngramConfig, ModelConfig
from ..errors import StartupError
from ..layers.engram import Engram
from ..weights.formats import Piece
from ..weights.table import WeightTable
from .blocks import projection

SEED_PER_LAYER = 10007


def _primes_from(start: int) -> Iterator[int]:
    for number in itertools.count(max(start, 2)):
        if all(number % factor for factor in range(2, math.isqrt(number) + 1)):
            yield number


def head_primes(engram: EngramConfig, layer: int) -> list[int]:
    """The rows of each head of a layer. All layers' heads take successive primes."""
    count = (engram.longest - 1) * engram.heads
    first = engram.layers.index(layer) * count
    return list(itertools.islice(_primes_from(engram.head_rows), first, first + count))


def multipliers(engram: EngramConfig, layer: int) -> list[int]:
    """Odd numbers whose products with any token class fit an int64."""
    bound = max((2**63 - 1) // engram.token_classes // 2, 1)
    halves = np.random.default_rng(SEED_PER_LAYER * layer).integers(0, bound, engram.longest)
    return (2 * halves + 1).tolist()


def classes_of(tokenizer: Tokenizer) -> list[int]:
    """Number the tokens so that those which differ only in case, accents or spaces are equal."""
    normalizer = normalizers.Sequence(
        [
            normalizers.NFKC(),
            normalizers.NFD(),
            normalizers.StripAccents(),
            normalizers.Lowercase(),
            normalizers.Replace(Regex(r"[ \t\r\n]+"), " "),
        ]
    )
    strip = normalizers.Strip()

    def spelling(token_id: int) -> str:
        text = tokenizer.decode([token_id], skip_special_tokens=False)
        if "\N{REPLACEMENT CHARACTER}" in text:  # it is part of a character
            return tokenizer.id_to_token(token_id) or text
        plain = normalizer.normalize_str(text)
        return plain if plain == " " else strip.normalize_str(plain) or text

    numbers: dict[str, int] = {}
    spellings = map(spelling, range(tokenizer.get_vocab_size()))
    return [numbers.setdefault(own, len(numbers)) for own in spellings]


def token_classes(config: ModelConfig, folder: Path, device: torch.device) -> Tensor | None:
    """For each token id, the number that Engram hashes. It follows from the tokenizer."""
    engram = config.engram
    if engram is None:
        return None
    path = folder / "tokenizer.json"
    try:
        classes = classes_of(Tokenizer.from_str(path.read_text("utf-8-sig")))
    except Exception as error:  # tokenizers raises nothing more specific
        raise StartupError(f"Engram needs the model's tokenizer: {path}: {error}") from error
    if (count := len(set(classes))) != engram.token_classes:
        raise StartupError(
            f"{path} is not this model's: it has {count} distinct tokens once they are normalized, "
            f"and engram_compressed_vocab_size is {engram.token_classes}"
        )
    unused = [classes[engram.pad_token_id]] * (config.vocab_size - len(classes))
    return torch.tensor(classes + unused, dtype=torch.int32, device=device)


def ngram_table(
    engram: EngramConfig, layer: int, values: Tensor, scales: Tensor | None, device: torch.device
) -> NgramTable:
    """A layer's rows, with the constants of its hashes on `device`."""
    primes = head_primes(engram, layer)
    integers = partial(torch.tensor, dtype=torch.int64, device=device)
    return NgramTable(
        values=values,
        scales=scales,
        multipliers=integers(multipliers(engram, layer)),
        primes=integers(primes),
        offsets=integers(list(itertools.accumulate(primes[:-1], initial=0))),
        pad_id=engram.pad_token_id,
    )


def build_engram(config: ModelConfig, table: WeightTable, prefix: str, layer: int) -> Engram:
    engram = cast(EngramConfig, config.engram)
    hidden = config.hidden_size
    rows = engram.rows[engram.layers.index(layer)]
    dim = engram.head_dim
    dtype = torch.uint8 if config.is_fp8 else table.dtype
    values = table.host_table(f"{prefix}.embed.weight", (rows, dim), dtype)
    scales = None
    if config.is_fp8:
        scales = table.host_table(f"{prefix}.embed.scale", (rows, dim // MX_RUN), dtype)
    ngrams = ngram_table(engram, layer, values, scales, table.device)
    width = len(ngrams.primes) * dim
    weight = projection(table, f"{prefix}.wkv", (HC_COPIES + 1) * hidden, width)
    return Engram(
        table=ngrams,
        runs=table.shard.of(width // MX_RUN, f"runs of {MX_RUN} columns of Engram's rows"),
        projection=table.matrix(weight),
        q_weight=table.tensor(Piece(f"{prefix}.q_weight", (HC_COPIES, hidden))),
        k_weight=table.tensor(Piece(f"{prefix}.k_weight", (HC_COPIES, hidden))),
        norm_eps=config.norm_eps,
    )
