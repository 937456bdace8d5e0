"""Sends requests to one server under test, and keeps every answer that it gives."""

from argparse import Namespace
from typing import Any

from ...errors import RemoteError
from ..remote import Json, Remote
from ..scored_tokens import ScoredTokens

Prompt = str | list[int]

_SAMPLING_FLAGS = (
    "temperature",
    "sampling_seed",
    "max_new_tokens",
    "frequency_penalty",
    "presence_penalty",
)
_SMALLEST_VOCABULARY = 256  # assumed of a server that does not say


def output_sample(answer: Json) -> ScoredTokens:
    meta = answer["meta_info"]
    entries = meta.get("output_token_logprobs") or []
    if len(entries) != meta["completion_tokens"]:
        raise RemoteError(
            f"an answer of {meta['completion_tokens']} tokens came with {len(entries)} log-probs"
        )
    return ScoredTokens.of(
        entries, answer["text"] if "text" in answer else str([entry[1] for entry in entries])
    )


class ServerProbe:
    def __init__(self, url: str, args: Namespace) -> None:
        self.args = args
        self.remote = Remote(url, args.api_key, args.admin_api_key, args.timeout)
        self.info = self.remote.info("server_info") | self.remote.info("model_info")
        self.is_ours = "fingerprint" in self.info  # SGLang reports none
        self.vocab_size: int = self.info.get("vocab_size") or _SMALLEST_VOCABULARY
        self.sampling: Json = {name: getattr(args, name) for name in _SAMPLING_FLAGS}
        # Each request's answers, with the occasion on which each was given.
        self.samples: dict[str, list[tuple[str, ScoredTokens]]] = {}
        if self.is_ours:  # with an index, a seed repeats even under --independent-samples
            self.sampling["sample_index"] = 0
        self._busy = False

    def flush_cache(self) -> bool:
        if not self._busy and not self.remote.flush_cache():
            self._busy = True
            print("The server is busy with other requests, so its cache is not flushed.")
        return not self._busy

    def _prompt(self, prompt: Prompt) -> Prompt:
        if isinstance(prompt, str) and self.info.get("skip_tokenizer_init"):
            return [byte % self.vocab_size for byte in prompt.encode()]
        return prompt

    def ask(
        self, prompts: list[Prompt], settings: list[Json] | None = None, **options: Any
    ) -> list[Json]:
        """Send one batch. `settings` are each prompt's changes to the sampling flags."""
        prompts = [self._prompt(prompt) for prompt in prompts]
        sampling = [self.sampling | own for own in settings or [{}] * len(prompts)]
        key = "text" if isinstance(prompts[0], str) else "input_ids"
        common = {"return_logprob": True, "stream": self.args.stream, **options}
        if self.args.separate_requests or len(prompts) == 1:
            pairs = zip(prompts, sampling, strict=True)
            return self.remote.generate_each(
                [{key: prompt, "sampling_params": own, **common} for prompt, own in pairs]
            )
        answers = self.remote.generate({key: prompts, "sampling_params": sampling, **common})
        if len(answers) != len(prompts):
            raise RemoteError(
                f"{self.remote.url} gave {len(answers)} answers to {len(prompts)} prompts"
            )
        return answers

    def note(self, request: str, occasion: str, sample: ScoredTokens) -> None:
        """Keep an answer, which must equal all others that are kept for this request."""
        self.samples.setdefault(request, []).append((occasion, sample))

    def note_batch(self, requests: list[str], answers: list[Json]) -> None:
        for row, (request, answer) in enumerate(zip(requests, answers, strict=True)):
            occasion = (
                "alone" if len(answers) == 1 else f"as row {row} of a batch of {len(answers)}"
            )
            self.note(request, occasion, output_sample(answer))

    def tally(self, request: str) -> str:
        """Return SGLang's result line, which counts different tokens and ignores log-probs."""
        samples = [sample.token_ids for _, sample in self.samples.get(request, [])]
        return f"total samples: {len(samples)}, Unique samples: {len(set(samples))}"

    @property
    def comparisons(self) -> int:
        return sum(len(samples) - 1 for samples in self.samples.values())

    def differences(self) -> list[str]:
        return [
            f"{request}, {first_occasion} and then {occasion}: {first.difference(sample)}"
            for request, ((first_occasion, first), *others) in self.samples.items()
            for occasion, sample in others
            if sample != first
        ]
