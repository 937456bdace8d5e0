"""Compiles a request's grammar ahead of it, so that a bad one is refused like any field.

Each grammar is first tried in a process of its own. The engine compiles only what has passed there.
"""

import asyncio
import json
import re
import signal
import socket
import subprocess
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

from ..distributed.processes import spawn
from ..engine.calls import CompileGrammar, SetVocabulary
from ..errors import RequestError
from ..generation import limits
from ..generation.builder import RequestBuilder
from ..generation.generation import Grammar
from ..sampling.grammars import COMPILING_THREADS

KEPT_UNUSED = 256  # compiled grammars that no request needs at present
LONGEST_LINE = 2**26
_PLACE = re.compile(r"at \d+\(\d+\): ")


class _Trial:
    """Runs `engine/grammar_trial.py`. It starts when it is needed, and again after it has ended."""

    _process: subprocess.Popen[bytes] | None = None
    _writer: asyncio.StreamWriter | None = None

    async def run(self, grammar: Grammar, vocab_size: int, vocabulary: str) -> str:
        """Return the grammar in llguidance's form. Cancelling this stops the work."""
        try:
            if not (self._process and self._writer) or self._process.poll() is not None:
                self.close()
                ours, theirs = socket.socketpair()
                with theirs:
                    self._process = spawn(
                        "engine.grammar_trial",
                        str(vocab_size),
                        str(limits.GRAMMAR_SECONDS),
                        environment={"OPENBLAS_NUM_THREADS": "1"},
                        stdin=theirs,
                        stdout=theirs,
                    )
                connection = asyncio.open_connection(sock=ours, limit=LONGEST_LINE)
                self._reader, self._writer = await connection
                self._writer.write(f"{vocabulary}\n".encode())
            self._writer.write(f"{json.dumps([grammar.source, grammar.is_ebnf])}\n".encode())
            line = b""
            with suppress(ConnectionError):
                line = await self._reader.readline()
        except asyncio.CancelledError:
            self.close()
            raise
        if not line.endswith(b"\n"):
            if self.close() == -signal.SIGALRM:
                raise RequestError(f"it takes over {limits.GRAMMAR_SECONDS} s to compile")
            raise RequestError("it is too deep or too large to compile")
        converted, refusal = json.loads(line)
        if refusal:
            raise RequestError(refusal)
        return str(converted)

    def close(self) -> int | None:
        """End the process, and return its exit status."""
        if self._writer:
            self._writer.close()
            self._writer = None
        if self._process is None:
            return None
        self._process.kill()
        return self._process.wait()


class _Entry:
    def __init__(self) -> None:
        self.holders = 0
        self.compiling: asyncio.Task[None] | None = None
        self.converted = ""  # set once the engine has been given it


def _key(grammar: Grammar) -> tuple[str, bool]:
    return grammar.source, grammar.is_ebnf


class GrammarCompiler:
    """Decides which grammars the engine keeps: all that requests hold, and the last unused ones."""

    def __init__(self, call: Callable[..., Awaitable[Any]], builder: RequestBuilder) -> None:
        self._call = call
        self._builder = builder
        self._vocabulary: asyncio.Task[str] | None = None
        self._held: dict[tuple[str, bool], _Entry] = {}
        self._unused: dict[tuple[str, bool], _Entry] = {}  # the oldest comes first
        self._in_engine = Counter[str]()  # two sources may convert to one grammar
        self._to_forget: set[str] = set()
        self._trials = [_Trial() for _ in range(COMPILING_THREADS)]
        self._idle: asyncio.LifoQueue[_Trial] = asyncio.LifoQueue()
        for trial in self._trials:
            self._idle.put_nowait(trial)

    def close(self) -> None:
        for entry in self._held.values():
            if entry.compiling:
                entry.compiling.cancel()
        for trial in self._trials:
            trial.close()

    def hold(self, grammar: Grammar) -> None:
        key = _key(grammar)
        if key not in self._held:
            self._held[key] = self._unused.pop(key, _Entry())
        self._held[key].holders += 1

    def release(self, grammar: Grammar) -> None:
        """Undo one `hold`. A grammar that nobody holds any more stops compiling."""
        key = _key(grammar)
        entry = self._held[key]
        entry.holders -= 1
        if entry.holders:
            return
        del self._held[key]
        task = entry.compiling
        if task is None or task.cancel() or task.cancelled() or task.exception():
            self._forget(entry)
            return
        self._unused[key] = entry
        if len(self._unused) > KEPT_UNUSED:
            self._forget(self._unused.pop(next(iter(self._unused))))

    def _forget(self, entry: _Entry) -> None:
        if entry.converted:
            self._in_engine[entry.converted] -= 1
            if not self._in_engine[entry.converted]:
                del self._in_engine[entry.converted]
                self._to_forget.add(entry.converted)

    async def compile(self, grammar: Grammar) -> None:
        """Wait until the engine has compiled a held grammar."""
        entry = self._held[_key(grammar)]
        if entry.compiling is None:
            entry.compiling = asyncio.create_task(self._compile(grammar, entry))
        try:
            await asyncio.shield(entry.compiling)  # other requests may wait for it too
        except RequestError as error:
            # A place in the grammar helps only one who has written it.
            cause = str(error) if grammar.is_ebnf else _PLACE.sub("", str(error))
            raise RequestError(f"{grammar.field} cannot be enforced: {cause}") from None

    def converted(self, grammar: Grammar) -> str:
        """Return the form in which the engine has compiled a held grammar."""
        return self._held[_key(grammar)].converted

    async def _send_vocabulary(self) -> str:
        tokenizer = self._builder.tokenizer
        if tokenizer is None or not self._builder.eos_ids:
            raise RequestError("this model has no token that ends an answer")
        description = await asyncio.to_thread(
            tokenizer.describe, self._builder.eos_ids, self._builder.ready.vocab_size
        )
        await self._call(SetVocabulary(description))
        return description

    async def _compile(self, grammar: Grammar, entry: _Entry) -> None:
        if self._vocabulary is None:
            self._vocabulary = asyncio.create_task(self._send_vocabulary())
        vocabulary = await asyncio.shield(self._vocabulary)
        trial = await self._idle.get()
        try:
            entry.converted = await trial.run(grammar, self._builder.ready.vocab_size, vocabulary)
            self._in_engine[entry.converted] += 1
            forget = list(self._to_forget - {entry.converted})
            self._to_forget.clear()
            await self._call(CompileGrammar(entry.converted, forget))
        finally:
            self._idle.put_nowait(trial)
