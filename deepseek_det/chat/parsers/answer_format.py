"""How the model writes its reasoning and its calls, as the two parsers say."""

from ...errors import StartupError
from ...tokenizer.tokenizer import Tokenizer
from ..reasoning import CLOSE, OPEN, THINK_STYLES
from . import harmony
from .call_formats import CALL_FORMATS
from .element_reader import ElementReader
from .elements import ELEMENT_FORMATS, ElementFormat
from .markers import Markers
from .reader import Expected, Reader
from .tagged import TaggedReader

FORMATS = CALL_FORMATS | ELEMENT_FORMATS


class AnswerFormat:
    def __init__(
        self,
        tokenizer: Tokenizer | None,
        reasoning_parser: str | None,
        tool_call_parser: str | None,
    ) -> None:
        self.is_harmony = harmony.HARMONY in (reasoning_parser, tool_call_parser)
        self.reads_reasoning = self.is_harmony or reasoning_parser is not None
        self.reads_calls = self.is_harmony or tool_call_parser is not None
        self.style = THINK_STYLES.get(reasoning_parser or "")
        self.calls = FORMATS.get(tool_call_parser or "")
        tags = [OPEN, CLOSE] if self.style else []
        tags += self.calls.tags if self.calls else []
        tags += harmony.TAGS if self.is_harmony else []
        self.markers = Markers(tokenizer, tags)
        missing = [tag for tag in harmony.TAGS if tag not in self.markers.ids]
        if tokenizer and self.is_harmony and missing:
            raise StartupError(f"the gpt-oss parsers need a tokenizer with the token {missing[0]}")

    @property
    def has_parallel_calls(self) -> bool:
        """Whether an answer may have several calls. Llama's and gpt-oss's end with the first."""
        return self.calls is not None and bool(self.calls.close)

    def starts_in_reasoning(self, by_prompt: bool | None) -> bool | None:
        if self.style is None:
            return False
        return True if by_prompt is None and self.style.always_thinks else by_prompt

    def end_ids(self, expected: Expected) -> list[int]:
        """Return gpt-oss's token that ends a call, which its first generation config left out."""
        token = self.markers.ids.get(harmony.CALL)
        return [token] if expected.tools and token is not None else []

    def reader(self, expected: Expected) -> Reader | None:
        """Return a reader for one answer, or None if the whole answer is content."""
        if not (expected.tools or (self.reads_reasoning and expected.separate_reasoning)):
            return None
        if self.is_harmony:
            return harmony.HarmonyReader(self.markers, expected)
        reader = ElementReader if isinstance(self.calls, ElementFormat) else TaggedReader
        return reader(self.markers, expected, self.style, self.calls)
