"""Owns the KV slots: the free ones, and a radix tree of those that hold a reusable prefix."""

from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

NOTHING = np.zeros(0, np.int32)


@dataclass(eq=False, slots=True)
class Node:
    tokens: np.ndarray
    slots: np.ndarray
    parent: "Node | None" = None
    children: dict[Hashable, "Node"] = field(default_factory=dict)  # by their first token
    users: int = 0  # the requests that hold this node or one below it


class Match(NamedTuple):
    """A cached prefix."""

    node: Node  # its last
    slots: np.ndarray


def common_length(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    (differences,) = (first[:length] != second[:length]).nonzero()
    return int(differences[0]) if len(differences) else length


class RadixCache:
    """Slots are 1 to `capacity`; slot 0 takes the writes of padding."""

    def __init__(self, capacity: int, enabled: bool = True) -> None:
        self.capacity = capacity
        self.enabled = enabled
        self.root = Node(NOTHING, NOTHING)
        self._free = np.arange(1, capacity + 1, dtype=np.int32)  # a stack
        self._free_count = capacity
        # Nodes without users, least recently used first. A child is let go before its parent, so
        # the first is a leaf.
        self._idle: OrderedDict[Node, None] = OrderedDict()
        self._idle_slots = 0

    @property
    def available(self) -> int:
        return self._free_count + self._idle_slots

    def allocate(self, count: int) -> np.ndarray:
        self._evict(count - self._free_count)
        self._free_count -= count
        return self._free[self._free_count : self._free_count + count].copy()

    def free(self, slots: np.ndarray) -> None:
        self._put_back(slots)

    def _put_back(self, slots: np.ndarray) -> None:
        self._free[self._free_count : self._free_count + len(slots)] = slots
        self._free_count += len(slots)

    def acquire(self, tokens: np.ndarray) -> Match:
        """Hold the longest cached prefix of `tokens`, until `release`."""
        node = self.root
        slots = [NOTHING]
        while len(tokens) and (child := node.children.get(tokens.item(0))):
            length = common_length(child.tokens, tokens)
            if not child.users:
                self._idle_slots -= length
            node = child if length == len(child.tokens) else self._split(node, child, length)
            self._idle.pop(node, None)
            node.users += 1
            slots.append(node.slots)
            tokens = tokens[length:]
        return Match(node, np.concatenate(slots))

    def extend(self, node: Node, tokens: np.ndarray, slots: np.ndarray) -> Node | None:
        """Give the tree `slots`, as what follows a held node, and hold the new node instead.

        None if the cache is off or already continues with that token: the slots then stay the
        caller's.
        """
        if not (self.enabled and len(tokens)) or tokens.item(0) in node.children:
            return None
        child = Node(tokens.copy(), slots.copy(), parent=node, users=1)
        node.children[tokens.item(0)] = child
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
        owned = np.concatenate([self._free[: self._free_count], *(n.slots for n in self._idle)])
        owners = np.bincount(owned, minlength=len(self._free) + 1)[1:]
        return int(np.abs(owners - 1).sum())

    def _split(self, parent: Node, child: Node, length: int) -> Node:
        # Copies, or a short node would keep a long one's memory alive.
        upper = Node(
            tokens=child.tokens[:length].copy(),
            slots=child.slots[:length].copy(),
            parent=parent,
            children={child.tokens.item(length): child},
            users=child.users,
        )
        parent.children[upper.tokens.item(0)] = upper
        child.parent = upper
        child.tokens = child.tokens[length:].copy()
        child.slots = child.slots[length:].copy()
        return upper

    def _evict(self, count: int) -> None:
        while count > 0:
            leaf = next(iter(self._idle))
            kept = max(len(leaf.slots) - count, 0)
            taken = leaf.slots[kept:]
            if not kept and leaf.parent is not None:
                del leaf.parent.children[leaf.tokens.item(0)]
                del self._idle[leaf]
            leaf.tokens = leaf.tokens[:kept]
            leaf.slots = leaf.slots[:kept]
            self._put_back(taken)
            self._idle_slots -= len(taken)
            count -= len(taken)
