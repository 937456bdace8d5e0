"""Chooses the seed and the sample index of a sampled request that leaves them to the server.

The seed follows from the server's --random-seed and the request's key, and each repeat takes the
next sample index. So a run gives the same set of samples after a restart, in any order of arrival.
"""

import hashlib
import json
import logging
import secrets
import sqlite3
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from ..config.server_args import ServerArgs
from ..errors import EngineError
from ..sampling.params import SamplingParams
from ..scheduler.request import packed_ids
from . import limits
from .generation import Generation, Sample

logger = logging.getLogger(__name__)

DEFAULT_SEED = 42
SEED_BITS = 53  # every JSON reader keeps that many
KEYED_PARAMS = """min_new_tokens stop_token_ids temperature top_k top_p min_p frequency_penalty
    presence_penalty repetition_penalty logit_bias grammar grammar_start""".split()  # noqa: SIM905


def choose_random_seed(args: ServerArgs) -> int:
    """Return --random-seed. Its default is fixed wherever a run is meant to repeat."""
    if args.random_seed is not None:
        return args.random_seed
    repeats = args.enable_deterministic_inference and not args.fresh_seeds
    return DEFAULT_SEED if repeats else secrets.randbits(SEED_BITS)


def repeat_key(generation: Generation, prompt: Sequence[int], params: SamplingParams) -> str:
    """Return a name that is equal for requests that can take one another's answers."""
    sampling = generation.sampling
    settings = [
        sampling.sampling_seed,
        sampling.max_new_tokens,  # as it was asked, since a null follows the size of the KV pool
        sorted(sampling.stop),
        generation.cache_salt,
        *(getattr(params, name) for name in KEYED_PARAMS),
    ]
    digest = hashlib.sha256(packed_ids(prompt)).digest()
    return hashlib.sha256(digest + json.dumps(settings).encode()).hexdigest()[:32]


def derived_seed(seed: int, key: str) -> int:
    digest = hashlib.sha256(f"{seed} {key}".encode()).digest()
    return int.from_bytes(digest[:8]) % 2**SEED_BITS


class SampleCounts:
    """Counts the samples that each request has had. Any thread may use it.

    The counts are in a temporary database, which moves to disk when it outgrows a small cache.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._database = sqlite3.connect("", isolation_level=None, check_same_thread=False)
        self._database.execute("PRAGMA journal_mode = MEMORY")
        self._database.execute("CREATE TABLE counts (key PRIMARY KEY, count) WITHOUT ROWID")
        self._has_advised = False
        self._has_advised_seeded = False

    def close(self) -> None:
        with self._lock:
            self._database.close()

    @contextmanager
    def _locked(self) -> Iterator[sqlite3.Connection]:
        try:
            with self._lock:
                yield self._database
        except sqlite3.Error as error:  # $TMPDIR is full, or the engine was shut down
            raise EngineError(f"the samples cannot be counted: {error}") from None

    def reset(self) -> None:
        with self._locked() as database:
            database.execute("DELETE FROM counts")

    def _take(self, key: str) -> int:
        with self._locked() as database:
            found = database.execute("SELECT count FROM counts WHERE key = ?", [key]).fetchone()
            count = found[0] if found else 0
            database.execute("REPLACE INTO counts VALUES (?, ?)", [key, count + 1])
        return count

    def params_of(self, sample: Sample) -> SamplingParams:
        """Return the parameters with which a sample is to be sent. Call it once for each."""
        params = sample.request.params
        if sample.repeat_key:
            return self.next_sample(sample.repeat_key, params)
        is_first = sample.generation.sampling.sample_index is None and not params.sample_index
        if is_first and params.temperature and not self._has_advised_seeded:
            key = repeat_key(sample.generation, sample.request.prompt, params)
            if self._take(key):
                self._has_advised_seeded = True
                logger.info(
                    "A sampled request was repeated with its seed, so it gets the same answer. "
                    "If a harness does this for pass@k, use --independent-samples"
                )
        return params

    def next_sample(self, key: str, params: SamplingParams) -> SamplingParams:
        """Return the parameters with the first sample that this key has not had yet."""
        count = self._take(key)
        if count > params.sample_index and not self._has_advised:
            self._has_advised = True
            logger.warning(
                "A sampled request was repeated, so it gets a new sample. For the same answer, "
                "send the seed and the sample_index that it reported, or start the server with "
                "--preferred-sampling-params '{\"sampling_seed\": 42}'"
            )
        # Once a seed's indices are used up, the samples go on under another seed.
        lap, index = divmod(count, limits.SAMPLE_INDEX + 1)
        seed = derived_seed(params.seed, f"lap {lap}") if lap else params.seed
        return replace(params, seed=seed, sample_index=index)
