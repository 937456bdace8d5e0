"""Compiles grammars on trial, as `python -m deepseek_det.engine.grammar_trial VOCAB_SIZE SECONDS`.

A compile cannot be interrupted, and a deep one overflows the stack. Here either costs one process.
Input is a line of JSON for the vocabulary, then one for each grammar. A line of output answers each
with its refusal, or null.
"""

import json
import resource
import signal
import sys
import threading

from ..distributed.processes import ignore_signals
from ..errors import RequestError
from ..sampling.grammars import Grammars

STACK_BYTES = 2**20  # less than any of the core's threads has, so that what passes here is safe
MEMORY_BYTES = 2**32


def main() -> None:
    ignore_signals()
    vocab_size, seconds = map(int, sys.argv[1:])
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    _, allowed = resource.getrlimit(resource.RLIMIT_DATA)
    if allowed == resource.RLIM_INFINITY or allowed > MEMORY_BYTES:
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, allowed))
    threading.stack_size(STACK_BYTES)
    grammars = Grammars(vocab_size, kept=0)
    grammars.set_vocabulary(json.loads(sys.stdin.readline())).exception()
    for line in sys.stdin:
        signal.alarm(seconds)  # which ends the process
        error = grammars.compiled(json.loads(line)).exception()
        signal.alarm(0)
        if error and not isinstance(error, RequestError):
            raise error
        print(json.dumps(error and str(error)), flush=True)


if __name__ == "__main__":
    main()
