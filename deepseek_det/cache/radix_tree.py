"""A radix tree of the token sequences whose pages are cached. It allocates nothing itself."""

from collections import OrderedDict
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

NOTHING = np.zeros(0, np.int32)

Edge = tuple[str, bytes]  # a cache salt, and the tokens of a node's first page


@dataclass(eq=False, slots=True)
class Node:
    tokens: np.ndarray  # [pages, page size]
    pages: np.ndarray
    salt: str = ""
    parent: "Node | None" = None
    children: dict[Edge, "Node"] = field(default_factory=dict)
    users: int = 0  # the requests that hold this node or one below it

    @property
    def edge(self) -> Edge:
        return self.salt, self.tokens[0].tobytes()


class Match(NamedTuple):
    """A cached prefix: its last node, and all of its pages."""

    node: Node
    pages: np.ndarray


def _common_pages(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    (differences,) = (first[:length] != second[:length]).ravel().nonzero()
    return int(differences[0]) // first.shape[1] if len(differences) else length


class RadixTree:
    """Tokens are given as int32 [pages, page size]. Only equal salts share a prefix."""

    def __init__(self) -> None:
        self.root = Node(NOTHING, NOTHING)
        self.idle_count = 0  # the pages that no request holds
        # Nodes without users, least recently used first. A child is released before its parent,
        # so the first one is always a leaf.
        self._idle: OrderedDict[Node, None] = OrderedDict()

    def acquire(self, tokens: np.ndarray, salt: str) -> Match:
        """Hold the longest cached prefix of `tokens`, until `release`."""
        node = self.root
        pages = [NOTHING]
        while len(tokens) and (child := node.children.get((salt, tokens[0].tobytes()))):
            length = _common_pages(child.tokens, tokens)
            if not child.users:
                self.idle_count -= length
            node = child if length == len(child.pages) else self._split(node, child, length)
            self._idle.pop(node, None)
            node.users += 1
            pages.append(node.pages)
            tokens = tokens[length:]
        return Match(node, np.concatenate(pages))

    def extend(self, node: Node, tokens: np.ndarray, pages: np.ndarray, salt: str) -> Node | None:
        """Add pages after a held node, and return the new node, which is held in its place.

        If the tree already continues with their first page, they stay the caller's.
        """
        child = Node(tokens.copy(), pages.copy(), salt, parent=node, users=1)
        return child if node.children.setdefault(child.edge, child) is child else None

    def release(self, node: Node) -> None:
        while node.parent is not None:
            node.users -= 1
            if not node.users:
                self._idle[node] = None
                self.idle_count += len(node.pages)
            node = node.parent

    def evict(self, count: int) -> np.ndarray:
        """Give up that many idle pages, from the ends of the least recently used sequences."""
        evicted = [NOTHING]
        self.idle_count -= count
        while count > 0:
            leaf = next(iter(self._idle))
            kept = max(len(leaf.pages) - count, 0)
            evicted.append(leaf.pages[kept:])
            count -= len(evicted[-1])
            if not kept and leaf.parent is not None:
                del leaf.parent.children[leaf.edge]
                del self._idle[leaf]
            leaf.tokens = leaf.tokens[:kept]
            leaf.pages = leaf.pages[:kept]
        return np.concatenate(evicted)

    def idle_pages(self) -> np.ndarray:
        return np.concatenate([NOTHING, *(node.pages for node in self._idle)])

    def _split(self, parent: Node, child: Node, length: int) -> Node:
        # Both halves are copied, or a short node would keep a long one's memory alive.
        upper = Node(child.tokens[:length].copy(), child.pages[:length].copy(), child.salt, parent)
        upper.users = child.users
        child.tokens = child.tokens[length:].copy()
        child.pages = child.pages[length:].copy()
        child.parent = upper
        upper.children[child.edge] = child
        parent.children[upper.edge] = upper
        return upper
