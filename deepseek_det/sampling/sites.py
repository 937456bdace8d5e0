"""What goes into the sampler and what comes out, as arrays on the host."""

from typing import NamedTuple

import numpy as np

from .params import SamplingParams, TokenLogprobs

NOT_FINITE = -1  # the token that is drawn from logits that hold NaN or +inf

# A request's settings as one record of numbers, so that a step gathers all of them in one go.
SETTINGS = np.dtype(
    [
        ("temperature", np.float64),
        ("top_k", np.int64),
        ("top_p", np.float64),
        ("min_p", np.float64),
        ("seed", np.int64),
        ("sample_index", np.int64),
        ("frequency_penalty", np.float64),
        ("presence_penalty", np.float64),
        ("repetition_penalty", np.float64),
        ("min_new_tokens", np.int64),
        ("logprob_temperature", np.float64),  # 0 for none
        ("top_logprobs", np.int64),
        ("return_logprob", np.bool_),
        ("is_penalized", np.bool_),
        ("is_filtered", np.bool_),
        ("logit_bias", np.bool_),  # whether there is any
        ("chosen_token_ids", np.bool_),  # likewise
        ("grammar", np.bool_),  # likewise
    ],
    align=True,
)


def settings_record(params: SamplingParams) -> tuple[float, ...]:
    values = [getattr(params, name) for name in SETTINGS.names or ()]
    return tuple(bool(value) if isinstance(value, list | str | None) else value for value in values)


class SampleSites(NamedTuple):
    """Rows of logits. Each draws an output token, or scores a prompt token. One entry for each."""

    table_rows: np.ndarray
    positions: np.ndarray  # of the token that the logits predict
    prompt_lengths: np.ndarray
    token_ids: np.ndarray  # at `positions`; meaningful where that is in the prompt
    context_hashes: np.ndarray  # of the request's first `hashed_lengths` tokens
    hashed_lengths: np.ndarray
    settings: np.ndarray  # of SETTINGS
    params: np.ndarray  # of SamplingParams, for the settings that are lists

    @property
    def size(self) -> int:
        return len(self.positions)

    @property
    def is_draw(self) -> np.ndarray:
        return self.positions >= self.prompt_lengths

    def take(self, which: np.ndarray | slice) -> "SampleSites":
        return SampleSites(*(column[which] for column in self))


class Draws(NamedTuple):
    """The sampler's results, valid once the device has finished the step."""

    sites: SampleSites
    token_ids: np.ndarray
    # If any site wants log-probs. Columns: its own token, the top ones, then the chosen ones.
    logprob_ids: np.ndarray | None = None
    logprobs: np.ndarray | None = None

    def token_logprobs(self) -> list[TokenLogprobs]:
        """The log-probs of the sites that want them, in order."""
        if self.logprob_ids is None or self.logprobs is None:
            return []
        logprobs = self.logprobs
        ids = self.logprob_ids
        first_chosen = 1 + int(self.sites.settings["top_logprobs"].max())

        def pairs(site: int, first: int, count: int) -> list[tuple[float, int]]:
            """A site's own columns only, so that one wide request does not slow the others."""
            if not count:
                return []
            cells = site, slice(first, first + count)
            return list(zip(logprobs[cells].tolist(), ids[cells].tolist(), strict=True))

        wanted = np.flatnonzero(self.sites.settings["return_logprob"])
        top: list[list[tuple[float, int]]] = [[]] * len(wanted)
        chosen = top
        if logprobs.shape[1] > 1:
            asked = list(zip(wanted.tolist(), self.sites.params[wanted], strict=True))
            top = [pairs(site, 1, own.top_logprobs) for site, own in asked]
            chosen = [pairs(site, first_chosen, len(own.chosen_token_ids)) for site, own in asked]
        columns = (logprobs[wanted, 0].tolist(), ids[wanted, 0].tolist(), top, chosen)
        return list(map(TokenLogprobs._make, zip(*columns, strict=True)))
