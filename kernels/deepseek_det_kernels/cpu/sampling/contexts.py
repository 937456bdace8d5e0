"""Handles the tokens that the host has not seen yet, as `sampling/contexts.py` does."""

import torch
from torch import Tensor

from ...attention.plan import unroll
from ...context_hash import hash_terms
from ...formats import Contexts, History, StepTokens


def enter_tokens(tokens: StepTokens, history: History) -> None:
    ids, positions, slots, table_rows = tokens
    drawn = history.drawn[table_rows, (positions + history.lead) % history.drawn.shape[1]]
    ids.copy_(torch.where(ids < 0, drawn, ids))
    history.token_ids[slots] = ids
    history.table[table_rows, positions] = slots


def hash_contexts(contexts: Contexts, history: History) -> Tensor:
    unhashed = (contexts.lengths - contexts.hashed_lengths).clamp(min=0)
    owners, steps = map(torch.from_numpy, unroll(unhashed.numpy()))
    positions = contexts.hashed_lengths[owners] + steps
    token_ids = history.tokens_at(contexts.table_rows[owners], positions)
    return contexts.hashes.index_add(0, owners, hash_terms(token_ids, positions))
