"""Grammars, compiled by llguidance, and the token masks that follow from them.

A mask is a function of the grammar and of the tokens drawn so far.
"""

import base64
import json
import os
import re
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ..errors import RequestError
from .params import SamplingParams

if TYPE_CHECKING:
    from llguidance import LLExecutor, LLMatcher, LLTokenizer

COMPILING_THREADS = 2
MOST_MASK_THREADS = 8
LONGEST_ERROR = 400
_QUOTED_LINE = re.compile(r"^ *(\d+ \|.*|\^+)$", re.MULTILINE)  # of the grammar, within an error


def _shortened(error: str) -> str:
    error = _QUOTED_LINE.sub("", error)
    return " ".join(error.split())[:LONGEST_ERROR]


class Constraint:
    """One request's place in its grammar."""

    def __init__(self, compiled: "Future[LLMatcher]", start: list[int]) -> None:
        self.errors: dict[int, str] = {}  # of the last step, by the length of the output
        self.matcher: LLMatcher | None = None  # until the grammar starts
        self._compiled = compiled
        self._start = start
        self._read = 0

    def advance(self, output: np.ndarray) -> None:
        """Read the tokens that have been added to `output` since the last call."""
        start = self._start
        while self.matcher is None:
            if output[max(self._read - len(start), 0) : self._read].tolist() == start:
                self.matcher = self._compiled.result().deep_copy()
            elif self._read == len(output):
                return
            else:
                self._read += 1
        for token in output[self._read :].tolist():
            # With ignore_eos, stop tokens follow the grammar's end, and llguidance refuses those.
            if not self.matcher.is_stopped():
                self.matcher.consume_token(token)
        self._read = len(output)

    def copy(self) -> "Constraint":
        other = Constraint(self._compiled, self._start)
        other.matcher = self.matcher and self.matcher.deep_copy()
        other._read = self._read
        return other


class ConstrainedRun(NamedTuple):
    """A request's draws in one step: behind its known output, then behind each of its drafts."""

    constraint: Constraint
    output: np.ndarray  # with the drafts
    sites: range

    @property
    def known(self) -> int:
        return len(self.output) - len(self.sites) + 1


class Masks(NamedTuple):
    bits: np.ndarray  # int32 [masks, words], a bit for each token that may be drawn
    of_sites: np.ndarray  # each site's mask; mask 0 allows every token

    def take(self, which: slice) -> "Masks":
        used, of_sites = np.unique(self.of_sites[which], return_inverse=True)
        return Masks(self.bits[used], of_sites)


class Grammars:
    """Compiles grammars on threads of its own, so that no step waits.

    It keeps each until the front end, which knows what its requests need, says to forget it.
    """

    _tokenizer: "Future[LLTokenizer]"
    _executor: "LLExecutor"

    def __init__(self, vocab_size: int) -> None:
        self._vocab_size = vocab_size
        self._unfinished = np.full(-(-vocab_size // 32), -1, np.int32)  # any token but an end
        self._threads = ThreadPoolExecutor(COMPILING_THREADS)
        self._compiled: dict[str, Future[LLMatcher]] = {}

    def set_vocabulary(self, description: str) -> "Future[LLTokenizer]":
        """Take the vocabulary from `Tokenizer.describe`. It must come before any grammar."""
        self._tokenizer = self._threads.submit(self._read_vocabulary, description)
        return self._tokenizer

    def _read_vocabulary(self, description: str) -> "LLTokenizer":
        from llguidance import LLExecutor, LLTokenizer

        self._executor = LLExecutor(min(os.cpu_count() or 1, MOST_MASK_THREADS))
        parts = json.loads(description)
        for token in parts["eos_ids"]:
            self._unfinished.view(np.uint32)[token // 32] &= ~np.uint32(1 << token % 32)
        shared = {"n_vocab": self._vocab_size, "eos_token": parts["eos_ids"]}
        try:
            if "tokenizer_json" in parts:
                return LLTokenizer(parts["tokenizer_json"], **shared)
            ranks = {base64.b64decode(token): rank for token, rank in parts["ranks"].items()}
            return LLTokenizer.from_tiktoken(  # type: ignore[attr-defined]
                encoder=ranks, special_tokens=parts["special"], pattern=parts["pattern"], **shared
            )
        except ValueError as error:
            reason = _shortened(str(error))
            raise RequestError(f"llguidance cannot use this tokenizer: {reason}") from None

    def compiled(self, grammar: str, forget: Sequence[str] = ()) -> "Future[LLMatcher]":
        for unused in forget:
            self._compiled.pop(unused, None)
        if grammar not in self._compiled:
            self._compiled[grammar] = self._threads.submit(self._compile, grammar)
        return self._compiled[grammar]

    def _compile(self, grammar: str) -> "LLMatcher":
        from llguidance import LLMatcher, LLParserLimits

        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self._tokenizer.result(), grammar, log_level=0, limits=limits)
        matcher.compute_bitmask()  # which finds a grammar that nothing satisfies
        # A warning says that some part would not be enforced.
        if problem := matcher.get_error() or "; ".join(matcher.get_grammar_warnings()):
            raise RequestError(_shortened(problem))
        return matcher

    def constraint(self, params: SamplingParams) -> Constraint | None:
        if not params.grammar:
            return None
        return Constraint(self.compiled(params.grammar), params.grammar_start)

    def masks(self, runs: Sequence[ConstrainedRun], site_count: int) -> Masks:
        """Return each draw's mask. If a grammar fails, its mask is empty and it has an error."""
        from llguidance.numpy import fill_next_token_bitmask_par

        sites = [site for run in runs for site in run.sites]
        self._tokenizer.result()
        bits = np.tile(self._unfinished, (1 + len(sites), 1))  # until a grammar starts
        bits[0] = -1
        of_sites = np.zeros(site_count, int)
        of_sites[sites] = np.arange(1, len(bits))
        for run in runs:
            run.constraint.errors.clear()
        cursors = [(run, run.constraint) for run in runs]
        depth = 0
        while cursors:
            for run, cursor in cursors:
                cursor.advance(run.output[: run.known + depth])
            started = [
                (run, cursor.matcher, int(of_sites[run.sites[depth]]))
                for run, cursor in cursors
                if cursor.matcher
            ]
            if started:
                targets = [(matcher, mask) for _, matcher, mask in started]
                fill_next_token_bitmask_par(self._executor, targets, bits)
            for run, matcher, mask in started:
                if matcher.is_error():
                    bits[mask] = 0
                    run.constraint.errors[run.known + depth] = _shortened(matcher.get_error())
            depth += 1
            # Drafts may be rejected, so a copy reads them.
            cursors = [
                (run, cursor.copy() if depth == 1 else cursor)
                for run, cursor in cursors
                if depth < len(run.sites)
            ]
        return Masks(bits, of_sites)
