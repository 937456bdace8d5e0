"""Drives a core without a front end, for the commands that run small models."""

from ..engine.core import Core
from ..errors import EngineError
from ..scheduler.request import OutputDelta, Request, TokenLogprobs


def all_logprobs(core: Core, requests: list[Request]) -> list[list[TokenLogprobs]]:
    """Answer the requests, and return each one's log-probs: the prompt's, then the output's."""
    events = core.step(list(requests))
    while core.busy:
        events += core.step([])
    scores: dict[int, list[TokenLogprobs]] = {request.id: [] for request in requests}
    for delta in (event for event in events if isinstance(event, OutputDelta)):
        if delta.error:
            raise EngineError(delta.error)
        scores[delta.id] += [*delta.input_logprobs, *delta.output_logprobs]
    if not all(scores.values()):
        raise EngineError("a request got no answer")
    return list(scores.values())
