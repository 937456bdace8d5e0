"""Writes a sample back as a request body, for a transcript."""

from .generation import Sample
from .native_request import OPENAI_SPELLINGS, SAMPLING_KEYS, GenerateSampling
from .protocol import Json

_CHAT_SPELLINGS = {ours: theirs for theirs, ours in OPENAI_SPELLINGS.items()}


def request_json(sample: Sample, samples: int = 1) -> Json:
    """Return a chat, or a body for /generate, that asks for `samples` answers from this one on.

    It spells out the seed, the limit and the server's defaults, which another server may not share.
    The samples of one prompt share its large values, so that those can be stored once.
    """
    generation = sample.generation
    params = sample.request.params
    given = sorted(generation.sampling.model_fields_set & SAMPLING_KEYS)
    settings = {name: getattr(generation.sampling, name) for name in given} | {
        "max_new_tokens": params.max_new_tokens,
        "sampling_seed": params.seed,
        "n": samples if samples > 1 else None,
        "sample_index": params.sample_index,
    }
    settings = {name: value for name, value in settings.items() if value is not None}
    if generation.conversation:
        settings = {_CHAT_SPELLINGS.get(name, name): value for name, value in settings.items()}
        if params.top_logprobs:
            settings |= {"logprobs": True, "top_logprobs": params.top_logprobs}
        return generation.conversation.chat_fields | settings
    if generation.grammar and not isinstance(generation.sampling, GenerateSampling):
        settings["ebnf"] = generation.grammar.source  # a completion's `response_format`
    scores = {
        "logprob_start_len": params.logprob_start if params.logprob_start >= 0 else None,
        "top_logprobs_num": params.top_logprobs or None,
        "token_ids_logprob": params.chosen_token_ids or None,
        "logprob_temperature": params.logprob_temperature,
    }
    return {
        "text" if isinstance(generation.prompt, str) else "input_ids": generation.prompt,
        "sampling_params": settings,
        **{name: value for name, value in scores.items() if value is not None},
    }
