"""Describes the routes' pydantic models in /openapi.json.

The routes read their bodies themselves.
"""

from typing import Any

from pydantic import BaseModel

from ..generation import limits
from ..generation.protocol import PER_PROMPT, GenerateRequest

Schema = dict[str, Any]


class _Error(BaseModel):
    message: str
    type: str
    code: int


class _Refusal(BaseModel):
    error: _Error


def _inlined(node: Any, definitions: Schema) -> Any:
    """Without references. An optional field may also be null."""
    if isinstance(node, list):
        return [_inlined(item, definitions) for item in node]
    if not isinstance(node, dict):
        return node
    if "$ref" in node:
        return _inlined(definitions[node["$ref"].rpartition("/")[2]], definitions)
    schema = {key: _inlined(value, definitions) for key, value in node.items()}
    properties = schema.get("properties", {})
    for name in properties.keys() - set(schema.get("required", ())):
        properties[name] = {"anyOf": [properties[name], {"type": "null"}]}
    return schema


def schema_of(model: type[BaseModel]) -> Schema:
    schema = model.model_json_schema()
    return _inlined(schema, schema.pop("$defs", {}))


def _json(schema: Schema) -> Schema:
    return {"application/json": {"schema": schema}}


def _refusals() -> Schema:
    refusal = {
        "description": "Refused; the message says why",
        "content": _json(schema_of(_Refusal)),
    }
    return {"4XX": refusal, "5XX": refusal}


def _taking(schema: Schema, required: bool = True) -> Schema:
    body = {"required": required, "content": _json(schema)}
    return {"requestBody": body, "responses": _refusals()}


def taking(*models: type[BaseModel], required: bool = True) -> Schema:
    """The `openapi_extra` of a route whose body is any one of these."""
    options = [schema_of(model) for model in models]
    return _taking({"anyOf": options} if len(options) > 1 else options[0], required)


def asking(query: type[BaseModel]) -> Schema:
    """The same for a query string."""
    fields = query.model_json_schema()["properties"]
    parameters = [{"name": name, "in": "query", "schema": fields[name]} for name in fields]
    return {"parameters": parameters, "responses": _refusals()}


def generating() -> Schema:
    """The same for /generate, which takes a batch too."""
    schema = schema_of(GenerateRequest)
    for name in PER_PROMPT:
        one = schema["properties"][name]
        several = {"type": "array", "items": one, "minItems": 1, "maxItems": limits.ANSWERS}
        schema["properties"][name] = {"anyOf": [one, several]}
    example = {"text": "The capital of France is", "sampling_params": {"max_new_tokens": 8}}
    return _taking(schema | {"examples": [example]})
