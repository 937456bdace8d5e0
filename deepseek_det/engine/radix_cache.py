"""Owns the KV slots: the free ones, and a radix tree of those that hold a reusable prefix."""

from array import array
from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TypeAlias

Ints: TypeAlias = "array[int]"


def ints(values: Iterable[int] = ()) -> Ints:
    return array("i", values)


@dataclass(eq=False, slots=True)
class Node:
    tokens: Ints
    slots: Ints
    parent: "Node | None" = None
    children: dict[int, "Node"] = field(default_factory=dict)
    users: int = 0  # the requests that hold this node or one below it


def _common_length(first: Ints, second: Ints) -> int:
    if first == second:
        return len(first)
    return next(
        (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b), min(len(first), len(second))
    )


class RadixCache:
    """Slots are 1 to `capacity`; slot 0 takes the writes of padding."""

    def __init__(self, capacity: int, enabled: bool = True) -> None:
        self.capacity, self.enabled = capacity, enabled
        self.root = Node(ints(), ints())
        self._free = ints(range(1, capacity + 1))
        # Nodes without users, least recently used first. A child is let go before its parent, so the first is a leaf.
        self._idle: OrderedDict[Node, None] = OrderedDict()
        self._idle_slots = 0

    @property
    def available(self) -> int:
        return len(self._free) + self._idle_slots

    def allocate(self, count: int) -> Ints:
        self._evict(count - len(self._free))
        start = len(self._free) - count
        slots = self._free[start:]
        del self._free[start:]
        return slots

    def free(self, slots: Ints) -> None:
        self._free.extend(slots)

    def acquire(self, tokens: Ints) -> tuple[Node, Ints]:
        """Hold the longest cached prefix of `tokens`, until `release`. Returns its last node and its slots."""
        node, slots = self.root, ints()
        while len(slots) < len(tokens) and (child := node.children.get(tokens[len(slots)])):
            length = _common_length(child.tokens, tokens[len(slots) : len(slots) + len(child.tokens)])
            if not child.users:
                self._idle_slots -= length
            node = child if length == len(child.tokens) else self._split(node, child, length)
            self._idle.pop(node, None)
            node.users += 1
            slots.extend(node.slots)
        return node, slots

    def extend(self, node: Node, tokens: Ints, slots: Ints) -> Node | None:
        """Give the tree `slots`, as what follows a held node, and hold the new node instead.

        None if the cache is off or already continues with that token: the slots then stay the caller's.
        """
        if not (self.enabled and tokens) or tokens[0] in node.children:
            return None
        child = node.children[tokens[0]] = Node(tokens, slots, node, users=1)
        return child

    def release(self, node: Node) -> None:
        while node.parent is not None:
            node.users -= 1
            if not node.users:
                self._idle[node] = None
                self._idle_slots += len(node.slots)
            node = node.parent

    def flush(self) -> None:
        self._evict(self._idle_slots)

    def leaked(self) -> int:
        """With no request running: how many slots are lost, held, or owned twice."""
        owned = list(self._free) + [slot for node in self._idle for slot in node.slots]
        return self.capacity - len(set(owned)) + len(owned) - len(set(owned))

    def _split(self, parent: Node, child: Node, length: int) -> Node:
        upper = Node(child.tokens[:length], child.slots[:length], parent, {child.tokens[length]: child}, child.users)
        parent.children[upper.tokens[0]] = child.parent = upper
        del child.tokens[:length], child.slots[:length]
        return upper

    def _evict(self, count: int) -> None:
        while count > 0:
            leaf = next(iter(self._idle))
            taken = min(count, len(leaf.slots))
            if taken == len(leaf.slots) and leaf.parent is not None:
                del leaf.parent.children[leaf.tokens[0]], self._idle[leaf]
            self._free.extend(leaf.slots[-taken:])
            del leaf.tokens[-taken:], leaf.slots[-taken:]
            self._idle_slots -= taken
            count -= taken
