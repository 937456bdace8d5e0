"""What differs between two transcripts, in words that both reports use."""

import json
from dataclasses import dataclass, field
from os.path import commonprefix
from typing import NamedTuple

from ...client.weights_digest import are_comparable
from ...config.validation import shown
from ...transcripts.format import changed_keys
from ...transcripts.reading import Transcript
from ..scored_tokens import ScoredTokens
from .pairing import Pair, Pairing, PlacedAnswer, pair_up

BEFORE = 60  # characters of context
AFTER = 40


class Branch(NamedTuple):
    """How one answer goes on from where the two part."""

    token: str
    text: str


@dataclass(kw_only=True)
class Difference:
    title: str
    prompt: str  # only its last characters
    notes: list[str] = field(default_factory=list)
    shared: str = ""  # the end of the text that both answers begin with
    branches: list[Branch] = field(default_factory=list)  # A's and B's, if the tokens differ


class Comparison(NamedTuple):
    names: list[str]
    setup: list[str]
    summary: list[str]
    differences: list[Difference]

    @property
    def is_equal(self) -> bool:
        return not self.setup and not self.differences


def _end(text: str) -> str:
    return text if len(text) <= BEFORE else "…" + text[-BEFORE:]


def _prompt(entry: PlacedAnswer) -> str:
    request = entry.request
    if request.get("messages"):
        content = request["messages"][-1].get("content")
        parts = content if isinstance(content, list) else [{"text": content}]
        return _end(" ".join(str(part.get("text")) for part in parts if isinstance(part, dict)))
    return _end(request.get("text") or f"ids {request.get('input_ids')}")


def _sample(entry: PlacedAnswer) -> ScoredTokens:
    ids = entry.answer.output_ids
    logprobs = (entry.answer.logprobs or []) + [None] * len(ids)
    return ScoredTokens.of(zip(logprobs, ids, strict=False))


def _branch(entry: PlacedAnswer, position: int, character: int) -> Branch:
    answer = entry.answer
    text = (answer.text or "")[character : character + AFTER]
    if position == len(answer.output_ids):
        return Branch(f"ends ({answer.finish_reason.get('type')})", text)
    logprobs = answer.logprobs or []
    logprob = logprobs[position] if position < len(logprobs) else None
    return Branch(f"id {answer.output_ids[position]}, log-prob {logprob}", text)


def _request_notes(pair: Pair) -> list[str]:
    first = pair.first.settings
    second = pair.second.settings
    notes = [
        f"{key} is {shown(first.get(key))} in A, {shown(second.get(key))} in B"
        for key in changed_keys(first, second)
    ]
    if pair.first.line.prompt_ids != pair.second.line.prompt_ids:
        notes.append("the prompt's tokens differ")
    return notes


def _prompt_score_note(pair: Pair) -> str:
    """Name the first prompt token whose score differs, for requests that score their prompts."""
    first, second = (entry.answer.input_token_logprobs or [] for entry in pair)
    for index, (ours, theirs) in enumerate(zip(first, second, strict=False)):
        if ours != theirs:
            return f"scored prompt token {index} has [log-prob, id] {ours} in A, {theirs} in B"
    return ""


def _difference(pair: Pair) -> Difference | None:
    first, second = map(_sample, pair)
    position = first.first_changed_token(second)
    notes = _request_notes(pair)
    if score_note := _prompt_score_note(pair):
        notes.append(score_note)
    places = f"A {pair.first.place}; B {pair.second.place}"
    prompt = _prompt(pair.first)
    if position is not None:
        shared = commonprefix([entry.answer.text or "" for entry in pair])
        return Difference(
            title=f"{places}: token {position} differs",
            prompt=prompt,
            notes=notes,
            shared=_end(shared),
            branches=[_branch(entry, position, len(shared)) for entry in pair],
        )
    if moved := first.difference(second):
        notes.append(moved)
    # Only `run` writes a message, and it follows from the tokens.
    keys = set(changed_keys(pair.first.answer.as_json(), pair.second.answer.as_json()))
    if not all(entry.answer.message for entry in pair):
        keys.discard("message")
    if not moved and not score_note:
        notes += [f"{key} differs" for key in sorted(keys)]
    return (
        Difference(title=f"{places}: the same tokens", prompt=prompt, notes=notes)
        if notes
        else None
    )


def _chat_parts(entry: PlacedAnswer) -> dict[str, str]:
    messages = enumerate(entry.request["messages"])
    parts = {"tools": entry.request.get("tools")} | {f"messages[{i}]": item for i, item in messages}
    return {name: json.dumps(part, ensure_ascii=False) for name, part in parts.items()}


def _parting(pairing: Pairing) -> list[Difference]:
    """Show where the first chats that have no partner differ, as where two agents' runs part."""
    sides = (pairing.only_first, pairing.only_second)
    chats = [next((item for item in side if "messages" in item.request), None) for side in sides]
    if not (chats[0] and chats[1]):
        return []
    first, second = _chat_parts(chats[0]), _chat_parts(chats[1])
    name = next((name for name in first | second if first.get(name) != second.get(name)), "")
    texts = [first.get(name, ""), second.get(name, "")]
    shared = commonprefix(texts)
    parting = Difference(
        title=f"A {chats[0].place}; B {chats[1].place}: the chats first differ in {name}",
        prompt=_prompt(chats[0]),
        shared=_end(shared),
        branches=[Branch("", text[len(shared) :][:AFTER]) for text in texts],
    )
    return [parting]


def _setup(first: Transcript, second: Transcript) -> list[str]:
    has_chats = first.has_chats or second.has_chats
    header = first.header if has_chats else first.header.replace(chat=None)
    found = header.differences(second.header, "in A", "in B")
    ours = sorted(first.llguidance_versions)
    theirs = sorted(second.llguidance_versions)
    if ours and theirs and ours != theirs:
        found.append(f"different llguidance: {', '.join(ours)} in A, {', '.join(theirs)} in B")
    return found


def compare(first: Transcript, second: Transcript) -> Comparison:
    pairing = pair_up(first, second)
    found = list(filter(None, map(_difference, pairing.pairs)))
    parted = [item for item in found if item.branches]
    others = [item for item in found if not item.branches]
    summary = [f"{len(parted)} of {len(pairing.pairs)} answers differ in their tokens."]
    if others:
        summary.append(f"{len(others)} have the same tokens, but other log-probs or settings.")
    for name, entries in (("A", pairing.only_first), ("B", pairing.only_second)):
        if entries:
            summary.append(f"{len(entries)} more are only in {name}.")
        others += [
            Difference(title=f"{name} {entry.place}: only in {name}", prompt=_prompt(entry))
            for entry in entries
        ]
    if not are_comparable(first.header.weights, second.header.weights):
        summary.append("The weights cannot be compared, since some were in no file.")
    for name, transcript in (("A", first), ("B", second)):
        if transcript.is_cut:
            summary.append(f"The last line of {name} is unfinished, and is left out.")
    names = [f"A: {first.path}", f"B: {second.path}"]
    return Comparison(names, _setup(first, second), summary, parted + _parting(pairing) + others)
