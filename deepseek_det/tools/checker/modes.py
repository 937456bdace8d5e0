"""The checker's modes.

Each asks for one thing in several ways, and notes the answers that must be equal. The
requests follow from the flags alone, so that two replicas are asked the same.
"""

import random
from collections.abc import Callable, Iterator
from itertools import islice

from ...errors import RemoteError
from ..remote import Json
from ..scored_tokens import ScoredTokens
from .probe import Prompt, ServerProbe, output_sample
from .prompts import SETTINGS, SHORT, long_text


def _batch_sizes(probe: ServerProbe) -> range:
    return range(probe.args.n_start, probe.args.n_start + probe.args.n_trials)


def _has_penalties(probe: ServerProbe) -> bool:
    return bool(probe.args.frequency_penalty or probe.args.presence_penalty)


def _deal(count: int) -> Iterator[int]:
    """Yield numbers below `count` in random order, each as often as the others."""
    rng = random.Random(0)
    while True:
        yield from rng.sample(range(count), count)


def _print_logprob_verdict(probe: ServerProbe) -> None:
    if probe.differences():
        print("Some logprobs differ across batch sizes!")
    elif probe.comparisons:
        print("Logprobs are identical across all batch sizes!")


def single(probe: ServerProbe) -> None:
    firsts = []
    for size in _batch_sizes(probe):
        answers = probe.ask([SHORT] * size)
        probe.note_batch(["the prompt"] * size, answers)
        firsts.append(output_sample(answers[0]))
        shown = "".join(letter if letter.isprintable() else " " for letter in firsts[-1].text)
        print(f"Trial {size} with batch size {size}: {shown}", flush=True)
    unique = len({sample.token_ids for sample in firsts})
    print(f"Total samples: {len(firsts)}, Unique samples: {unique}")
    _print_logprob_verdict(probe)


def prefix(probe: ServerProbe) -> None:
    lengths = probe.args.prefix_lengths
    names = [f"Prompt {index} with prefix length {length}" for index, length in enumerate(lengths)]
    deck = _deal(len(lengths))
    for size in _batch_sizes(probe):
        picks = list(islice(deck, size))
        probe.flush_cache()
        answers = probe.ask([long_text(lengths[pick]) for pick in picks])
        probe.note_batch([names[pick] for pick in picks], answers)
        counts = " ".join(
            f"# prefix length {length}: {picks.count(index)},"
            for index, length in enumerate(lengths)
        )
        print(f"Testing Trial {size} with batch size {size}, {counts}", flush=True)
    for name in names:
        print(f"{name}: {probe.tally(name)}")
    _print_logprob_verdict(probe)


def mixed(probe: ServerProbe) -> None:
    lengths = probe.args.prefix_lengths
    # With a seed, min_p fails an assertion that brings SGLang's scheduler down.
    kinds = {name: own for name, own in SETTINGS.items() if probe.is_ours or "min_p" not in own}
    names = [f"Request {index} ({name})" for index, name in enumerate(kinds)]
    prompts = [long_text(lengths[index % len(lengths)]) for index in range(len(names))]
    settings = [
        own | {"sampling_seed": probe.args.sampling_seed + index}
        for index, own in enumerate(kinds.values())
    ]

    def ask(picks: list[int]) -> None:
        probe.flush_cache()
        answers = probe.ask([prompts[pick] for pick in picks], [settings[pick] for pick in picks])
        probe.note_batch([names[pick] for pick in picks], answers)

    print(f"Asking each of {len(names)} requests alone", flush=True)
    for index in range(len(names)):
        ask([index])
    deck = _deal(len(names))
    for size in _batch_sizes(probe):
        ask(list(islice(deck, size)))
        print(f"Testing Trial {size} with batch size {size}", flush=True)
    for name in names:
        print(f"{name}: {probe.tally(name)}")
    _print_logprob_verdict(probe)


def radix_cache(probe: ServerProbe) -> None:
    """Continue an answer from the cache that its decoding left, from a part, and from none."""

    def ask(prompt: list[int], flush: bool, **settings: int) -> Json:
        if flush and not probe.flush_cache():
            raise RemoteError("radix_cache needs to flush the cache; run it on an idle server")
        return probe.ask([prompt], [{"ignore_eos": True, **settings}])[0]

    ids = range(100 if probe.vocab_size > 200 else 0, min(probe.vocab_size, 50000))
    prompt = random.Random(0).choices(ids, k=100)
    decoded = output_sample(ask(prompt, flush=True))
    longer = prompt + list(decoded.token_ids[:-1])
    answers = {"cached": ask(longer, flush=False, max_new_tokens=1)}
    ask(longer[:37], flush=True, max_new_tokens=1)
    answers["partly cached"] = ask(longer, flush=False, max_new_tokens=1)
    answers["uncached"] = ask(longer, flush=True, max_new_tokens=1)
    for occasion, answer in answers.items():
        probe.note("the next token", occasion, output_sample(answer))
        logprob, token = answer["meta_info"]["output_token_logprobs"][0][:2]
        reused = answer["meta_info"].get("cached_tokens", 0)
        print(
            f"Prefill, {occasion}: {reused} of {len(longer)} tokens reused; token {token}, "
            f"log-prob {logprob}"
        )
    # Penalties count output tokens only.
    if not _has_penalties(probe):
        last = ScoredTokens(decoded.token_ids[-1:], decoded.bits[-1:])
        found = last.difference(output_sample(answers["cached"])) or "the same"
        print(f"Decode, then cached prefill (p_vs_d judges this): {found}")
    if not answers["cached"]["meta_info"].get("cached_tokens"):
        raise RemoteError("no token was reused, so the radix cache was not tested; is it disabled?")
    if probe.differences():
        print("TEST FAILED - The radix cache changes the answer!")
    else:
        print("TEST PASSED - Radix cache is consistent!")


def p_vs_d(probe: ServerProbe) -> None:
    """Generate, then score each prompt and its output in one prefill."""
    options: Json = {"logprob_start_len": 0}
    if probe.args.temperature not in (0, 1) or _has_penalties(probe):
        if not probe.is_ours:  # SGLang would ignore the field, and seem to differ
            raise RemoteError("on this server, p_vs_d needs --temperature 0 or 1 and no penalties")
        options["logprob_temperature"] = 1.0
    rng = random.Random(0)
    longest = max(probe.args.prefix_lengths)
    for size in _batch_sizes(probe):
        slices = (long_text(rng.randint(1, longest)) for _ in range(size))
        prompts: list[Prompt] = list(islice([SHORT, "Count from one to twenty: ", *slices], size))
        probe.flush_cache()
        metas = [answer["meta_info"] for answer in probe.ask(prompts, **options)]
        decoded = [
            ScoredTokens.of(meta["input_token_logprobs"] + meta["output_token_logprobs"])
            for meta in metas
        ]
        probe.flush_cache()
        prompts = [list(sample.token_ids) for sample in decoded]
        scored = probe.ask(prompts, [{"max_new_tokens": 1}] * size, **options)
        print(f"Testing Trial {size} with batch size {size}")
        for index, (first, answer) in enumerate(zip(decoded, scored, strict=True)):
            second = ScoredTokens.of(answer["meta_info"]["input_token_logprobs"])
            probe.note(f"sequence {index} of trial {size}", "decoded", first)
            probe.note(f"sequence {index} of trial {size}", "prefilled", second)
            tokens = "Token match" if first.token_ids == second.token_ids else "Token mismatch"
            found = first.difference(second)
            logprobs = f"mismatch: {found}" if found else f"match: {len(first.bits)} tokens"
            print(f"  Sequence {index}: {tokens}. Logprobs {logprobs}", flush=True)


MODES: dict[str, Callable[[ServerProbe], None]] = {
    mode.__name__: mode for mode in (single, prefix, radix_cache, p_vs_d, mixed)
}
