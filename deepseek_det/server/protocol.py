"""The bodies of the routes other than /generate."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, PlainValidator

from ..chat.conversation import Conversation
from ..chat.tools import ResponseFormat
from ..client.control_bodies import Name
from ..config.validation import Invalid, integer, number, text
from ..generation import limits
from ..generation.protocol import (
    ALWAYS_OFF,
    LABELS,
    Body,
    CacheSalt,
    DecodedIds,
    PromptIds,
    PromptText,
    Rid,
    Seed,
    SharedSampling,
    TokenCount,
    TopLogprobs,
    listing,
)

LONGEST_FLUSH_WAIT = 3600

Text = Annotated[str, text()]


class StreamOptions(Body):
    labels = ["include_obfuscation"]
    always_off = ["include_internal_content"]

    include_usage: bool = False
    continuous_usage_stats: bool = False


class OpenAIRequest(SharedSampling):
    labels = LABELS

    model: Text | None = None
    max_tokens: TokenCount | None = None
    min_tokens: TokenCount = 0
    seed: Seed | None = None
    rid: Rid | None = None
    cache_salt: CacheSalt = ""
    stream: bool = False
    stream_options: StreamOptions = Field(default_factory=StreamOptions)
    response_format: ResponseFormat | None = None
    return_token_ids: bool = False


def _prompts(value: object) -> object:
    """The parser checks each of them."""
    if not isinstance(value, str | list):
        raise Invalid("must be a text, a list of token ids, or a list of either")
    return value


_Prompts = PromptText | list[PromptText] | PromptIds | list[PromptIds]


class CompletionRequest(OpenAIRequest):
    prompt: Annotated[Any, PlainValidator(_prompts, json_schema_input_type=_Prompts)]
    echo: bool = False
    logprobs: TopLogprobs | None = None
    best_of: Annotated[int, integer(1, limits.SAMPLES)] = 1


class ChatRequest(OpenAIRequest, Conversation):
    always_off = [*ALWAYS_OFF, "add_special_tokens"]  # the template writes them

    max_completion_tokens: TokenCount | None = None
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    separate_reasoning: bool = True
    stream_reasoning: bool = True
    parallel_tool_calls: bool = True


class AbortRequest(Body):
    always_off = ["from_non_owner"]

    rid: Text = ""
    abort_all: bool = False


class TokenizeRequest(Body):
    always_off = ["continue_final_message"]

    model: Any = None

    prompt: Text
    add_special_tokens: bool = True


class TokenizeBatch(TokenizeRequest):
    prompt: Annotated[list[Text], listing("entries", most=limits.ANSWERS)]  # type: ignore[assignment]


class TokenizeChat(Conversation):
    always_off = ["add_special_tokens"]  # the template writes them

    model: Any = None


class DetokenizeRequest(Body):
    model: Any = None

    tokens: DecodedIds
    skip_special_tokens: bool = True


class DetokenizeBatch(DetokenizeRequest):
    tokens: Annotated[list[DecodedIds], listing("entries", most=limits.ANSWERS)]  # type: ignore[assignment]


def _is_a_path(path: str) -> str:
    if not path or not path.isprintable():
        raise Invalid("must be a folder or a Hugging Face repository")
    return path


class UpdateWeightsRequest(Body):
    always_off = [*ALWAYS_OFF, "is_async", "keep_pause", "recapture_cuda_graph", "token_step"]

    model_path: Annotated[Name, AfterValidator(_is_a_path)]
    load_format: Name | None = None
    weight_version: Name | None = None
    abort_all_requests: bool = False
    flush_cache: bool = True  # it is flushed either way: old keys would spoil new answers


class FlushQuery(Body):
    timeout: Annotated[float, number(0, LONGEST_FLUSH_WAIT)] = 0.0


class LoadQuery(Body):
    audit: Literal["true", "false"] = "false"


class LoadsQuery(Body):
    include: Literal["core", "all"] = "all"  # there is only the core section
    dp_rank: str | None = None  # default: all
    format: Literal["json"] = "json"
