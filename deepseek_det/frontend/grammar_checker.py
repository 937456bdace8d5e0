"""Has the core compile a request's grammar first, so that a bad one is refused like any field."""

import asyncio
from collections import OrderedDict
from typing import Any, Protocol

from ..errors import RequestError
from ..sampling.grammars import COMPILING_THREADS, KEPT
from ..scheduler.request import Request
from . import limits
from .parsing import Parser


class CallCore(Protocol):
    async def __call__(self, name: str, **arguments: Any) -> Any: ...


class GrammarChecker:
    def __init__(self, call: CallCore, parser: Parser) -> None:
        self._call = call
        self._parser = parser
        self._vocabulary_sent: asyncio.Task[None] | None = None
        self._passed: OrderedDict[str, None] = OrderedDict()
        # A grammar's time limit starts when a thread is free for it.
        self._threads = asyncio.Semaphore(COMPILING_THREADS)

    async def check(self, requests: list[Request]) -> None:
        fields = {request.params.grammar: request.output.grammar_field for request in requests}
        for grammar, field in fields.items():
            if not grammar or grammar in self._passed:
                continue
            try:
                await self._compile(grammar)
            except RequestError as error:
                raise RequestError(f"{field} cannot be enforced: {error}") from None

    async def _send_vocabulary(self) -> None:
        tokenizer = self._parser.tokenizer
        if tokenizer is None or not self._parser.eos_ids:
            raise RequestError("this model has no token that ends an answer")
        description = await asyncio.to_thread(tokenizer.describe, self._parser.eos_ids)
        await self._call("set_vocabulary", description=description)

    async def _compile(self, grammar: str) -> None:
        if self._vocabulary_sent is None:
            self._vocabulary_sent = asyncio.create_task(self._send_vocabulary())
        await asyncio.shield(self._vocabulary_sent)
        async with self._threads:
            if grammar in self._passed:
                return
            try:
                async with asyncio.timeout(limits.GRAMMAR_SECONDS):
                    await self._call("compile_grammar", grammar=grammar)
            except TimeoutError:
                raise RequestError(f"it takes over {limits.GRAMMAR_SECONDS} s to compile") from None
        self._passed[grammar] = None
        if len(self._passed) > KEPT:
            self._passed.popitem(last=False)
