"""The fields that OpenAI's routes share, and the fields with which their replies start."""

import uuid
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from ...config.validation import Invalid
from ...generation.builder import RequestBuilder
from ...generation.protocol import (
    LABELS,
    Body,
    CacheSalt,
    Json,
    Rid,
    Sampling,
    Seed,
    Text,
    TokenCount,
    refusal,
)
from ...generation.schemas import Schema


class StreamOptions(Body):
    labels = ["include_obfuscation", "reasoning_summary_delivery"]
    always_off = ["include_internal_content"]

    include_usage: bool = False
    continuous_usage_stats: bool = False


class OpenAIRequest(Sampling):
    # None of these can change an answer. Nothing is stored, and no hosted tool is called.
    labels = [
        *LABELS,
        *("client_metadata", "max_tool_calls", "prediction", "store"),
        *("prompt_cache_options", "prompt_cache_retention"),
    ]

    max_new_tokens: TokenCount | None = Field(None, alias="max_tokens")
    min_new_tokens: TokenCount = Field(0, alias="min_tokens")
    sampling_seed: Seed | None = Field(None, alias="seed")
    model: Text = ""
    rid: Rid | None = None
    cache_salt: CacheSalt = ""
    modalities: list[Literal["text"]] = Field(default_factory=list, fail_fast=True)
    stream: bool = False
    stream_options: StreamOptions = Field(default_factory=StreamOptions)

    def head(self, builder: RequestBuilder, id_prefix: str) -> Json:
        """Return the id of the reply, and what makes it."""
        args = builder.ready.args
        if ":" in self.model and self.model != args.model_name:
            rule = (
                "names a LoRA adapter after its colon, and there are none; merge it into the model"
            )
            raise refusal("model", rule, self.model)
        mode = "" if args.enable_deterministic_inference else "nondeterministic-"
        return {
            "id": f"{id_prefix}{uuid.uuid4().hex}" if self.rid is None else self.rid,
            "model": args.model_name,
            "system_fingerprint": mode + builder.ready.fingerprint,
        }


class Format(Body):
    """The form of an answer. A schema is always enforced, and the model is not shown it."""

    type: Literal["text", "json_object", "json_schema"] = "text"

    @property
    def given_schema(self) -> Schema | None:
        raise NotImplementedError

    @model_validator(mode="after")
    def _has_its_schema(self) -> Self:
        if (self.type == "json_schema") != (self.given_schema is not None):
            raise Invalid("must have a schema if, and only if, its type is json_schema")
        return self

    @property
    def enforced(self) -> Schema | None:
        return {"type": "object"} if self.type == "json_object" else self.given_schema


class NamedSchema(Body):
    labels = ["name", "description"]

    schema_: dict[str, Any] = Field(alias="schema")
    strict: bool = True


class ResponseFormat(Format):
    json_schema: NamedSchema | None = None

    @property
    def given_schema(self) -> Schema | None:
        return self.json_schema.schema_ if self.json_schema else None
