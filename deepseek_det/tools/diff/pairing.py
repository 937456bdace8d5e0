"""Finds the answers of two transcripts that belong together. Their order may differ."""

from collections import defaultdict, deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from ...client.weights_digest import digest
from ...transcripts.format import PROMPT_KEYS, Json, Line, StoredAnswer
from ...transcripts.jsonl import Record
from ...transcripts.reading import Transcript


@dataclass(frozen=True)
class PlacedAnswer:
    """One answer, with the line that it is in."""

    record: Record
    line: Line
    sample: int  # its place among the line's answers

    @property
    def request(self) -> Json:
        return self.line.request

    @property
    def answer(self) -> StoredAnswer:
        return self.line.answers[self.sample]

    @property
    def place(self) -> str:
        return self.record.place + f", sample {self.sample}" * (len(self.line.answers) > 1)

    @cached_property
    def settings(self) -> Json:
        """Return the settings that would ask for this answer alone."""
        fields = self.request | self.request.get("sampling_params", {})
        first = fields.get("sample_index")
        left_out = (*PROMPT_KEYS, "sampling_params", "n")
        own = {key: value for key, value in fields.items() if key not in left_out}
        return own | {"sample_index": (first if isinstance(first, int) else 0) + self.sample}

    @cached_property
    def prompt_digest(self) -> str:
        return digest(self.request.get(key) for key in PROMPT_KEYS)


class Pair(NamedTuple):
    first: PlacedAnswer
    second: PlacedAnswer


class Pairing(NamedTuple):
    pairs: list[Pair]
    only_first: list[PlacedAnswer]
    only_second: list[PlacedAnswer]


# Answers are paired by each of these keys in turn, from the closest match to the loosest.
_KEYS: list[Callable[[PlacedAnswer], Hashable]] = [
    lambda entry: (entry.prompt_digest, digest([entry.settings])),
    lambda entry: (entry.prompt_digest, entry.settings["sample_index"]),
    lambda entry: (digest([entry.line.prompt_ids]), entry.settings["sample_index"]),
    lambda entry: entry.prompt_digest,
]


def _entries(transcript: Transcript) -> list[PlacedAnswer]:
    """List the answers. Aborted ones come last, so that a client's retry takes their place."""
    entries = [
        PlacedAnswer(record, line, sample)
        for record, line in zip(transcript.records, transcript.lines, strict=True)
        for sample in range(len(line.answers))
    ]
    if transcript.header.is_recording:  # a harness that ran twice counts once
        firsts: dict[str, PlacedAnswer] = {}
        for entry in entries:
            firsts.setdefault(digest([entry.request, entry.answer.as_json()]), entry)
        entries = list(firsts.values())
    return sorted(entries, key=lambda entry: entry.answer.is_aborted)


def pair_up(first_transcript: Transcript, second_transcript: Transcript) -> Pairing:
    first = _entries(first_transcript)
    second = _entries(second_transcript)
    pairs = []
    for key in _KEYS:
        waiting: defaultdict[Hashable, deque[PlacedAnswer]] = defaultdict(deque)
        for entry in second:
            waiting[key(entry)].append(entry)
        unmatched = []
        for entry in first:
            if candidates := waiting.get(key(entry)):
                pairs.append(Pair(entry, candidates.popleft()))
            else:
                unmatched.append(entry)
        first = unmatched
        taken = {id(pair.second) for pair in pairs}
        second = [entry for entry in second if id(entry) not in taken]
    pairs.sort(key=lambda pair: (pair.first.record.line, pair.first.sample))
    return Pairing(pairs, first, second)
