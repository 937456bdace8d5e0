"""Compiles a request's grammar ahead of it, so that a bad one is refused like any field.

A process of its own goes first. The core compiles only what has passed there.
"""

import asyncio
import json
import signal
import subprocess
from collections import OrderedDict
from contextlib import suppress
from typing import Any, Protocol

from ..distributed.processes import spawn
from ..errors import RequestError
from ..generation import limits
from ..generation.parsing import Parser
from ..sampling.grammars import COMPILING_THREADS, KEPT
from ..scheduler.request import Request


class CallCore(Protocol):
    async def __call__(self, name: str, **arguments: Any) -> Any: ...


class _Trial:
    """A process that starts when it is first needed, and again after a grammar has ended it."""

    _process: subprocess.Popen[str] | None = None

    def run(self, vocab_size: int, vocabulary: str, grammar: str) -> None:
        lines = [grammar]
        if self._process is None or self._process.poll() is not None:
            self.close()
            lines.insert(0, vocabulary)
            self._process = spawn(
                "grammar_trial",
                str(vocab_size),
                str(limits.GRAMMAR_SECONDS),
                environment={"OPENBLAS_NUM_THREADS": "1"},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
            )
        process: Any = self._process
        with suppress(BrokenPipeError):
            print(*map(json.dumps, lines), sep="\n", file=process.stdin, flush=True)
        if not (answer := process.stdout.readline()):
            if process.wait() == -signal.SIGALRM:
                raise RequestError(f"it takes over {limits.GRAMMAR_SECONDS} s to compile")
            raise RequestError("it is too deep or too large to compile")
        if refusal := json.loads(answer):
            raise RequestError(refusal)

    def close(self) -> None:
        if self._process:
            with suppress(BrokenPipeError), self._process:
                self._process.kill()


class GrammarChecker:
    def __init__(self, call: CallCore, parser: Parser) -> None:
        self._call = call
        self._parser = parser
        self._vocabulary: asyncio.Task[str] | None = None
        self._passed: OrderedDict[str, None] = OrderedDict()
        self._compiling: dict[str, asyncio.Task[None]] = {}
        self._trials = [_Trial() for _ in range(COMPILING_THREADS)]
        self._idle: asyncio.LifoQueue[_Trial] = asyncio.LifoQueue()
        for trial in self._trials:
            self._idle.put_nowait(trial)

    def close(self) -> None:
        for task in self._compiling.values():
            task.cancel()
        for trial in self._trials:
            trial.close()

    async def check(self, requests: list[Request]) -> None:
        fields = {request.params.grammar: request.output.grammar_field for request in requests}
        for grammar, field in fields.items():
            if not grammar or grammar in self._passed:
                continue
            if grammar not in self._compiling:
                self._compiling[grammar] = asyncio.create_task(self._compile(grammar))
            try:
                await asyncio.shield(self._compiling[grammar])  # others may wait for it too
            except RequestError as error:
                raise RequestError(f"{field} cannot be enforced: {error}") from None

    async def _send_vocabulary(self) -> str:
        tokenizer = self._parser.tokenizer
        if tokenizer is None or not self._parser.eos_ids:
            raise RequestError("this model has no token that ends an answer")
        description = await asyncio.to_thread(tokenizer.describe, self._parser.eos_ids)
        await self._call("set_vocabulary", description=description)
        return description

    async def _compile(self, grammar: str) -> None:
        if self._vocabulary is None:
            self._vocabulary = asyncio.create_task(self._send_vocabulary())
        trial = await self._idle.get()
        try:
            vocabulary = await self._vocabulary
            await asyncio.to_thread(trial.run, self._parser.ready.vocab_size, vocabulary, grammar)
            await self._call("compile_grammar", grammar=grammar)
        finally:
            self._idle.put_nowait(trial)
            del self._compiling[grammar]
        self._passed[grammar] = None
        if len(self._passed) > KEPT:
            self._passed.popitem(last=False)
