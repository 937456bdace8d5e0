"""Converts and compiles grammars on trial, in a process of its own.

Neither can be interrupted, and a deep grammar overflows the stack. Here that costs one process.
The arguments are the vocabulary's size and a time limit in seconds. The first line of input is the
vocabulary. Each later one is [source, is_ebnf], and is answered by a line [grammar, refusal].
"""

import json
import resource
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import suppress
from graphlib import CycleError, TopologicalSorter

from llguidance import LLMatcher
from llguidance.gbnf_to_lark import (
    ASTNode,
    GrammarParser,
    RuleNode,
    RuleRefNode,
    is_lark_syntax,
    resolve,
)

from ..distributed.processes import ignore_signals
from ..errors import RequestError
from ..sampling.grammars import Grammars

STACK_BYTES = 2**20  # less than any of the core's threads has, so that what passes here is safe
MEMORY_BYTES = 2**32


def _references(node: ASTNode) -> Iterator[str]:
    if isinstance(node, RuleRefNode):
        yield node.name
    for child in node.children():
        yield from _references(child)


def gbnf_as_lark(source: str) -> str:
    """Convert GBNF as llguidance does, at linear cost.

    Its `resolve` passes over all rules until none changes. One pass is enough if each rule comes
    after those that it uses.
    """
    rules = GrammarParser().parse(source)
    sorter = TopologicalSorter({name: set(_references(rule)) for name, rule in rules.items()})
    with suppress(CycleError):  # the rules in a cycle come last
        sorter.prepare()
    ordered: dict[str, RuleNode] = {}
    while names := sorter.get_ready():
        ordered |= {name: rules[name] for name in names if name in rules}
        sorter.done(*names)
    resolve(ordered | rules)
    return "\n".join(["%llguidance {}", *map(str, rules.values())])


def _from_ebnf(source: str) -> str:
    try:
        lark = source if is_lark_syntax(source) else gbnf_as_lark(source)
    except Exception as error:  # llguidance raises plain ones
        raise RequestError(f"it is not valid GBNF: {str(error)[:300]}") from None
    return LLMatcher.grammar_from_lark(lark)


def main() -> None:
    ignore_signals()
    vocab_size, seconds = map(int, sys.argv[1:])
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    _, allowed = resource.getrlimit(resource.RLIMIT_DATA)
    if allowed == resource.RLIM_INFINITY or allowed > MEMORY_BYTES:
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, allowed))
    threading.stack_size(STACK_BYTES)
    grammars = Grammars(vocab_size)
    grammars.set_vocabulary(sys.stdin.readline()).exception()
    last = ""
    for line in sys.stdin:
        source, is_ebnf = json.loads(line)
        signal.alarm(seconds)  # which ends the process
        try:
            grammar = _from_ebnf(source) if is_ebnf else source
            compiled = grammars.compiled(grammar, forget=[last])
            last = grammar
            compiled.result()
            answer = [grammar, None]
        except RequestError as error:
            answer = [None, str(error)]
        signal.alarm(0)
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    main()
