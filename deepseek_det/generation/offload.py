"""The one rule that keeps work whose cost follows a request's size off the event loop.

Cost is counted in units of a few microseconds, such as one JSON value checked, one token parsed or
one log-prob written. A long call into C holds the GIL even on a thread, so callers also cut it up.
"""

import asyncio
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

T = TypeVar("T")

LOOP_COST = 1024  # the most that the event loop takes on at once
IDS_PER_UNIT = 16  # token ids or bytes that are only copied
CHARACTERS_PER_UNIT = 4  # of a text that is tokenized
SAMPLE_COST = 16  # of making or showing one answer, however short


async def offloaded(cost: int, work: Callable[..., T], *arguments: Any) -> T:
    """Run costly work on a thread. Other work runs at once, and so never waits for a thread."""
    return work(*arguments) if cost <= LOOP_COST else await asyncio.to_thread(work, *arguments)


def size_of(value: object, most: int, characters_per_value: int = 1) -> int:
    """Count the values in JSON-like data. The count stops soon after it passes `most`."""
    size = 0
    level = [value]
    while level:
        inner: list[Any] = []
        for item in level:
            if isinstance(item, str):
                size += len(item) // characters_per_value
            elif isinstance(item, (list, dict, tuple)):
                size += len(item)
                if size <= most:
                    inner += item.values() if isinstance(item, dict) else item
            if size > most:
                return size
        level = inner
    return size


def body_cost(body: Mapping[str, Any]) -> int:
    """Estimate the cost of reading a body of any route, which has not been checked yet."""
    cost = 0
    others = dict(body)
    for key in ("text", "input_ids", "prompt"):
        prompt = body.get(key)
        if not (isinstance(prompt, list | tuple) and prompt):
            continue
        if isinstance(prompt[0], int):
            cost += len(others.pop(key)) // IDS_PER_UNIT
        else:
            cost += LOOP_COST  # each prompt of a batch is checked with all of the other fields
    cost += size_of(others, LOOP_COST, CHARACTERS_PER_UNIT)
    for fields in (body, body.get("sampling_params")):
        n = fields.get("n") if isinstance(fields, Mapping) else None
        if n is not None:
            cost += SAMPLE_COST * n if type(n) is int else LOOP_COST
    return cost
