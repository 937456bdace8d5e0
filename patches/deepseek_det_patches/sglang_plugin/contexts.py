"""Keeps the context hash of each of SGLang's running requests, for the sampler's noise.

With overlapped scheduling the newest token is on the device alone. So the host hashes a request
when it joins a batch, and the device adds each token that it draws.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from deepseek_det_kernels.context_hash import context_hash, hash_terms

from .hooks import Hook


class ContextHashes:
    """The hash of each request's context, by the rows of SGLang's request pool."""

    _rows: Tensor  # of the batch that is being sampled

    def __init__(self) -> None:
        # Two buffers, as SGLang schedules on one stream while it samples on another.
        self._joined = torch.zeros(0)  # [rows, 2]: the hash and the length at joining
        self._drawn = torch.zeros(0)  # [rows]: the hash that includes the latest draw

    def _allocate(self, pool: Any) -> None:
        table = pool.req_to_token
        if len(self._drawn) != len(table):
            self._joined = table.new_zeros(len(table), 2, dtype=torch.int64)
            self._drawn = table.new_zeros(len(table), dtype=torch.int64)

    def join(self, original: Hook, batch: Any) -> None:
        """The hook on the methods that give a batch's requests their rows."""
        original(batch)
        self._allocate(batch.req_to_token_pool)
        contexts = [np.array([*req.origin_input_ids, *req.output_ids]) for req in batch.reqs]
        joined = torch.tensor([(context_hash(tokens), len(tokens)) for tokens in contexts])
        self._joined[batch.req_pool_indices] = joined.to(self._joined.device, non_blocking=True)

    def sample(self, original: Hook, runner: Any, output: Any, batch: Any, **options: Any) -> Any:
        """The hook on `ModelRunner.sample`, as SGLang's sampler is not told the rows."""
        self._allocate(runner.req_to_token_pool)
        self._rows = batch.req_pool_indices
        return original(runner, output, batch, **options)

    def before(self, positions: Tensor) -> Tensor:
        """The hashes of the contexts of the tokens that are drawn at `positions`."""
        rows = self._rows[: len(positions)]
        hashes, lengths = self._joined[rows].unbind(1)
        return torch.where(positions == lengths, hashes, self._drawn[rows])

    def extend(self, hashes: Tensor, token_ids: Tensor, positions: Tensor) -> None:
        self._drawn[self._rows[: len(hashes)]] = hashes + hash_terms(token_ids, positions)
