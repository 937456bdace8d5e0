"""Describes the routes' bodies in /openapi.json. FastAPI never sees them."""

from typing import Any

from fastapi import FastAPI
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from ..generation import limits
from ..generation.native_request import PER_PROMPT, GenerateRequest
from ..generation.protocol import Json

COMPONENT = "#/components/schemas/{model}"


class Error(BaseModel):
    message: str
    type: str
    code: int | str | None = None  # Anthropic's errors have none


class ErrorReply(BaseModel):
    error: Error


class taking(dict[str, Any]):
    """The `openapi_extra` of a route whose body is any one of these models. `describe` fills it."""

    def __init__(self, *models: type[BaseModel], required: bool = True) -> None:
        super().__init__(requestBody={"required": required})
        self.models = models


def asking(query: type[BaseModel]) -> Json:
    """Return the `openapi_extra` of a route that reads this model from its query string."""
    fields = query.model_json_schema()["properties"]
    return {
        "parameters": [{"name": name, "in": "query", "schema": fields[name]} for name in fields]
    }


def describe(app: FastAPI) -> Json:
    if app.openapi_schema:
        return app.openapi_schema
    extras = [getattr(route, "openapi_extra", None) for route in app.routes]
    bodies = [extra for extra in extras if isinstance(extra, taking)]
    models: list[type[BaseModel]] = [
        ErrorReply,
        *(model for body in bodies for model in body.models),
    ]
    references, schema = models_json_schema(
        [(model, "validation") for model in dict.fromkeys(models)], ref_template=COMPONENT
    )

    def content(*kinds: type[BaseModel]) -> Json:
        options = [references[kind, "validation"] for kind in kinds]
        return {"application/json": {"schema": {"anyOf": options} if options[1:] else options[0]}}

    refusal = {"description": "Refused; the message says why", "content": content(ErrorReply)}
    for body in bodies:
        body["requestBody"]["content"] = content(*body.models)
        body["responses"] = {"4XX": refusal, "5XX": refusal}
    generate = schema["$defs"][GenerateRequest.__name__]
    generate["examples"] = [{"text": "Paris is in", "sampling_params": {"max_new_tokens": 8}}]
    for name in PER_PROMPT:
        one = generate["properties"][name]
        batch = {"type": "array", "items": one, "minItems": 1, "maxItems": limits.ANSWERS}
        generate["properties"][name] = {"anyOf": [one, batch]}
    spec = FastAPI.openapi(app)
    spec.setdefault("components", {}).setdefault("schemas", {}).update(schema["$defs"])
    return spec
