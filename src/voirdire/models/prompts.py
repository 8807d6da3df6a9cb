"""Embedding untrusted text in prompts, and parsing structured replies."""

import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import orjson
from pydantic_core import CoreSchema, SchemaValidator, ValidationError, core_schema

from voirdire.answers.embedded_json import InvalidJsonError, extract_json
from voirdire.models.calls import ResponseParseError

Schema = dict[str, Any]

_CONTROL_TOKEN = re.compile(
    r"<(?=[|｜][^\s<>]{1,40}[|｜]>|/?(?:start|end)_of_turn>)|\[(?=/?INST\])"
)
_SCALAR_SCHEMAS: dict[str, CoreSchema] = {
    "string": core_schema.str_schema(strict=True),
    "integer": core_schema.int_schema(strict=True),
    "number": core_schema.union_schema(
        [core_schema.int_schema(strict=True), core_schema.float_schema(strict=True)],
        custom_error_type="float_type",
    ),
    "boolean": core_schema.bool_schema(strict=True),
    "null": core_schema.none_schema(),
}


def wrap_in_tag(tag: str, text: str) -> str:
    """Wrap `text` in `tag`, escaping anything that would close the tag or end the chat turn."""
    escaped = escape_control_tokens(text)
    if "<" in escaped:
        escaped = re.sub(rf"(?i)<(?=\s*/?\s*{re.escape(tag)}\b)", "&lt;", escaped)
    return f"<{tag}>\n{escaped}\n</{tag}>"


def escape_control_tokens(text: str) -> str:
    """Escape chat control tokens, which llama.cpp and Ollama interpret anywhere in a prompt."""
    return _CONTROL_TOKEN.sub(r"\g<0> ", text) if "<" in text or "[" in text else text


def build_object_schema(**properties: Schema) -> Schema:
    """Build an object schema for strict servers: all `properties` required, no others allowed."""
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


def build_enum_schema(choices: Sequence[str] | Sequence[int]) -> Schema:
    """Build the schema of an enum with the values `choices`."""
    return {"type": "string" if isinstance(choices[0], str) else "integer", "enum": list(choices)}


def parse_json_reply(text: str) -> Any:
    """Return the JSON value in `text`, or raise `ResponseParseError`. Nothing is repaired."""
    try:
        return extract_json(text)
    except InvalidJsonError as error:
        raise ResponseParseError(str(error)) from error


def validate_json(value: Any, schema: Mapping[str, Any]) -> Any:
    """Validate `value` against the types, enums and properties of the JSON Schema `schema`.

    For servers that ignore schemas, an enum value may differ in letter case, be a quoted number,
    or be a boolean for "yes" or "no".
    """
    try:
        return _compile_validator(orjson.dumps(schema)).validate_python(value)
    except ValidationError as error:
        first_error = error.errors()[0]
        location = ".".join(map(str, first_error["loc"])) or "the reply"
        raise ResponseParseError(f"{location}: {first_error['msg']}") from error


@lru_cache(maxsize=256)
def _compile_validator(schema_json: bytes) -> SchemaValidator:
    return SchemaValidator(_convert_schema(orjson.loads(schema_json)))


def _convert_schema(schema: Schema) -> CoreSchema:
    if "enum" in schema:
        return _convert_enum(schema["enum"])
    if "type" not in schema:
        is_object = "properties" in schema or "required" in schema
        return (
            _convert_schema({**schema, "type": "object"}) if is_object else core_schema.any_schema()
        )
    if isinstance(names := schema["type"], list):
        return core_schema.union_schema([_convert_schema({**schema, "type": n}) for n in names])
    if schema["type"] == "array":
        return core_schema.list_schema(_convert_schema(schema.get("items", {})), strict=True)
    if schema["type"] == "object":
        required = schema.get("required", ())
        properties = {name: {} for name in required} | schema.get("properties", {})
        fields = {
            name: core_schema.typed_dict_field(_convert_schema(item), required=name in required)
            for name, item in properties.items()
        }
        return core_schema.typed_dict_schema(fields, extra_behavior="allow")
    return _SCALAR_SCHEMAS[schema["type"]]


def _convert_enum(choices: list[Any]) -> CoreSchema:
    by_spelling = {str(choice).casefold(): choice for choice in choices}

    def normalize_choice(value: Any) -> Any:
        spelling = str(value).strip().casefold()
        if isinstance(value, bool) and spelling not in by_spelling:
            spelling = "yes" if value else "no"
        return by_spelling.get(spelling, spelling)

    literal = core_schema.literal_schema(choices)
    return core_schema.no_info_before_validator_function(normalize_choice, literal)
