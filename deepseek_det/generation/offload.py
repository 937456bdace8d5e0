"""Keeps work whose cost follows a request's size off the event loop.

A thread is not enough by itself: a long call into C holds the GIL, so such work is also cut up.
"""

import asyncio
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

T = TypeVar("T")


def is_small(value: object, most: int, characters_per_value: int) -> bool:
    """Whether JSON-like data has at most that many values. It looks at no more of them."""
    room = most
    level = [value]
    while level:
        inner: list[Any] = []
        for item in level:
            kind = type(item)
            if kind is int or kind is float or item is None:
                continue
            if isinstance(item, str):
                room -= len(item) // characters_per_value
            elif isinstance(item, (list, dict, tuple)):
                room -= len(item)
                if room >= 0:
                    inner += item.values() if isinstance(item, dict) else item
            elif isinstance(item, Iterator):  # of unknown length
                return False
            if room < 0:
                return False
        level = inner
    return True


async def offloaded(is_light: bool, work: Callable[..., T], *arguments: Any) -> T:
    """Light work runs at once, so that it never queues behind heavy work for a thread."""
    return work(*arguments) if is_light else await asyncio.to_thread(work, *arguments)
