"""The base class of each API's side of a request, from its body to its reply or stream."""

from abc import ABC, abstractmethod

from .generation import Sample
from .protocol import Json
from .request_output import Update


class Renderer(ABC):
    """A subclass's constructor reads one body into samples, and its methods render their answers.

    A long list in what they return may be an iterator. They are called one at a time, on the event
    loop or on a thread.
    """

    names_events = False  # whether a stream spells each event's `type` on a line of its own

    def __init__(self, samples: list[Sample]) -> None:
        self.samples = samples
        self.is_streamed = samples[0].generation.stream

    @abstractmethod
    def whole(self, updates: list[Update]) -> object:
        """Return the unstreamed reply. Each update holds all of one finished answer."""

    def opening(self) -> list[Json]:
        """Return a stream's events that come before any token."""
        return []

    @abstractmethod
    def events(self, update: Update) -> list[Json]:
        """Return a stream's events for what is new in one answer."""

    def closing(self) -> list[Json]:
        """Return a stream's events that follow the end of its last answer."""
        return []

    def failure(self, error: Json) -> list[Json]:
        """Return a stream's last events if it fails. `error` is the body of a refusal."""
        return [error]

    def cost(self, update: Update) -> int:
        """Estimate the cost of rendering an update; see `offload`."""
        return update.cost
