"""Finds the answers of two transcripts that belong together. Their order may differ."""

from collections import defaultdict, deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from ...client.weights_digest import digest
from ...server.transcripts.header import Json
from ..jsonl import Record
from ..transcripts.format import Transcript

PROMPT_KEYS = ("text", "input_ids", "messages")


@dataclass(frozen=True)
class Entry:
    """One answer."""

    record: Record
    sample: int  # its place among the line's answers

    @property
    def request(self) -> Json:
        return self.record.value["request"]

    @property
    def answer(self) -> Json:
        return self.record.value["answers"][self.sample]

    @property
    def place(self) -> str:
        has_several = len(self.record.value["answers"]) > 1
        return self.record.place + f", sample {self.sample}" * has_several

    @cached_property
    def settings(self) -> Json:
        """Those that would ask for this answer alone."""
        fields = self.request | self.request.get("sampling_params", {})
        first = fields.get("sample_index")
        left_out = (*PROMPT_KEYS, "sampling_params", "n")
        own = {key: value for key, value in fields.items() if key not in left_out}
        return own | {"sample_index": (first if isinstance(first, int) else 0) + self.sample}

    @cached_property
    def prompt_digest(self) -> str:
        return digest(self.request.get(key) for key in PROMPT_KEYS)


class Pair(NamedTuple):
    first: Entry
    second: Entry


class Pairing(NamedTuple):
    pairs: list[Pair]
    only_first: list[Entry]
    only_second: list[Entry]


# From the closest match to the loosest.
_KEYS: list[Callable[[Entry], Hashable]] = [
    lambda entry: (entry.prompt_digest, digest([entry.settings])),
    lambda entry: (entry.prompt_digest, entry.settings["sample_index"]),
    lambda entry: (tuple(entry.record.value["prompt_ids"]), entry.settings["sample_index"]),
    lambda entry: entry.prompt_digest,
]


def _entries(transcript: Transcript) -> list[Entry]:
    """Aborted ones come last, so that a client's retry takes their place."""
    entries = [
        Entry(record, sample)
        for record in transcript.records
        for sample in range(len(record.value["answers"]))
    ]
    if transcript.header.is_recording:  # a harness that ran twice counts once
        firsts: dict[str, Entry] = {}
        for entry in entries:
            firsts.setdefault(digest([entry.request, entry.answer]), entry)
        entries = list(firsts.values())
    return sorted(entries, key=lambda entry: entry.answer["finish_reason"].get("type") == "abort")


def pair_up(first_transcript: Transcript, second_transcript: Transcript) -> Pairing:
    first = _entries(first_transcript)
    second = _entries(second_transcript)
    pairs = []
    for key in _KEYS:
        waiting: defaultdict[Hashable, deque[Entry]] = defaultdict(deque)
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
