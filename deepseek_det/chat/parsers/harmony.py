"""Reads gpt-oss's answers, which are messages whose headers name a channel and a recipient.

The prompt ends with `<|start|>assistant`, so an answer begins within its first header.
"""

import re

from .call_formats import json_object
from .reader import Reader
from .scanner import Waiting

HARMONY = "gpt-oss"  # the name of both parsers
START = "<|start|>"
CHANNEL = "<|channel|>"
CONSTRAIN = "<|constrain|>"
MESSAGE = "<|message|>"
END = "<|end|>"
CALL = "<|call|>"
RETURN = "<|return|>"
TAGS = (START, CHANNEL, CONSTRAIN, MESSAGE, END, CALL, RETURN)
RECIPIENT = " to="
NAMESPACE = "functions."
EFFORTS = ("low", "medium", "high")


class HarmonyReader(Reader):
    def _parse(self) -> Waiting[None]:
        has_header = not self._expected.is_continued and (yield from self._sees_header())
        has_more = True
        if not has_header:
            has_more = bool((yield from self._scanner.until(self._ends(), self._content)))
            yield from self._closing()
        while has_more:
            has_more = yield from self._message()

    def _ends(self) -> list[str]:
        return [self._markers.sign(tag) for tag in (END, CALL, RETURN, START)]

    def _closing(self) -> Waiting[None]:
        for tag in (END, CALL, RETURN):
            if (yield from self._scanner.accept(self._markers.sign(tag))):
                return

    def _sees_header(self) -> Waiting[bool]:
        for word in (CHANNEL, START, MESSAGE, RECIPIENT):
            if (yield from self._scanner.sees(self._markers.sign(word))):
                return True
        return False

    def _message(self) -> Waiting[bool]:
        """Read one message, and return whether another may follow."""
        scanner = self._scanner
        pieces: list[str] = []
        message = yield from scanner.until([self._markers.sign(MESSAGE)], pieces.append)
        header = self._markers.spelled("".join(pieces))
        if not message:
            # A header that was cut short is dropped. Any other text is content.
            if START not in header and CHANNEL not in header:
                self._content(header)
            return False
        yield from scanner.accept(message)
        if recipient := re.search(r"\bto=([^\s<]+)", header):
            found = yield from self._call(header, recipient[1])
        elif f"{CHANNEL}analysis" in header:
            self.is_reasoning = True
            found = yield from scanner.until(self._ends(), self._reasoning)
        else:
            found = yield from scanner.until(self._ends(), self._content)
        yield from self._closing()
        if found and self.is_reasoning:
            self._end_reasoning()
        return bool(found)

    def _call(self, header: str, recipient: str) -> Waiting[str]:
        """Read a call's arguments, and return the tag that ends them."""
        call = self._hold(recipient.removeprefix(NAMESPACE))
        space = yield from self._scanner.space()
        pieces = []

        def take(piece: str) -> None:
            pieces.append(self._markers.spelled(piece))
            call.add(pieces[-1])

        found = yield from self._scanner.until(self._ends(), take)
        arguments = "".join(pieces)
        is_valid = json_object(arguments) is not None and call.finish()
        if not (is_valid or call.is_sent):
            self._content(header + MESSAGE + space + arguments)
        return found
