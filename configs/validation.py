"""Validates settings, with errors that name the source, the setting, its value and the allowed values."""

import re
from collections.abc import Iterator, Mapping, Sequence
from difflib import get_close_matches
from typing import Any

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from ..errors import UserError
from .assignments import Assignment, get_fields

MAX_VALUE_LENGTH = 120
TYPE_NAMES = {
    "integer": "an integer",
    "number": "a finite number",
    "boolean": "true or false",
    "string": "a string",
    "array": "a list",
    "object": "a mapping of `name: value` entries",
    "null": "null",
}
BOUND_OPERATORS = {"minimum": ">=", "exclusiveMinimum": ">", "maximum": "<=", "exclusiveMaximum": "<"}


def validate_settings[Model: BaseModel](
    model: type[Model], settings: Mapping[str, Any], assignments: Sequence[Assignment] = ()
) -> Model:
    """Return `settings` as a `model`. Errors cite `assignments`, the user's entries in the order applied."""
    try:
        return model.model_validate(settings)
    except ValidationError as error:  # not chained, because pydantic's message shows the input
        raise build_setting_error(model, settings, assignments, error.errors()[0]) from None


def build_setting_error(
    model: type[BaseModel], settings: Mapping[str, Any], assignments: Sequence[Assignment], details: ErrorDetails
) -> UserError:
    keys: tuple[str, ...] = ()
    value: Any = settings
    for part in details["loc"]:  # `loc` also contains the names of union members
        if isinstance(value, Mapping) and part in value:
            keys, value = (*keys, str(part)), value[part]
    key = ".".join(keys)
    related = [assignment for assignment in assignments if assignment.keys[: len(keys)] == keys]
    reason = details["msg"].removeprefix("Value error, ")
    if details["type"] == "missing":
        return UserError(f"The setting {'.'.join(map(str, details['loc']))!r} is required.")
    if details["type"] == "value_error" and isinstance(value, Mapping):  # a rule on several settings
        sources = ", ".join(dict.fromkeys(assignment.source for assignment in related))
        return UserError(f"{sources and f'{sources}: '}Invalid setting{f' {key}' if key else 's'}: {reason}.")
    location = format_location(related[-1]) if related else ""
    if details["type"] == "extra_forbidden":
        return UserError(f"{location}Unknown setting {key!r}. {_suggest_key(model, keys)}")
    if details["type"] != "value_error" and (allowed := _describe_setting(model, keys)):
        reason = f"expected {allowed}"
    if related and related[-1].keys == keys and related[-1].text is not None:
        value = related[-1].text
    return UserError(f"{location}Invalid setting {key}={format_value(value)}: {reason}.")


def format_location(assignment: Assignment) -> str:
    return f"{assignment.source}, line {assignment.line}: " if assignment.line else f"{assignment.source}: "


def format_value(value: Any) -> str:
    """Format `value` without a possible password: omit a collection's contents and any text before an `@`."""
    if isinstance(value, Mapping | list | set):
        return "{...}" if isinstance(value, Mapping) else "[...]"
    text = re.sub(r"^(\w+://)?.*@", r"\1***@", "null" if value is None else str(value), flags=re.DOTALL)
    return (text[:MAX_VALUE_LENGTH] + "..." * (len(text) > MAX_VALUE_LENGTH)) or "(empty)"


def _suggest_key(model: type[BaseModel], keys: tuple[str, ...]) -> str:
    candidates = list(_list_keys(model))
    same_name = [candidate for candidate in candidates if candidate.rpartition(".")[2] == keys[-1]]
    if matches := same_name or get_close_matches(".".join(keys)[:MAX_VALUE_LENGTH], candidates, n=1):
        return f"Did you mean {' or '.join(map(repr, matches))}?"
    siblings = [candidate for candidate in candidates if tuple(candidate.split(".")[:-1]) == keys[:-1]]
    return f"The settings are: {', '.join(siblings)}."


def _list_keys(schema: Any) -> Iterator[str]:
    for name, field in get_fields(schema).items():
        yield name
        yield from (f"{name}.{key}" for key in _list_keys(field))


def _describe_setting(model: type[BaseModel], keys: tuple[str, ...]) -> str:
    """Describe the values that the JSON schema of `model` allows at `keys`; empty if unspecified."""
    root = model.model_json_schema()
    schema: Any = root
    for key in keys:
        if "$ref" in schema:
            schema = root["$defs"][schema["$ref"].rpartition("/")[2]]
        schema = schema.get("properties", {}).get(key) or schema.get("additionalProperties")
        if not isinstance(schema, dict):
            return ""
    return _describe_values(schema)


def _describe_values(schema: Mapping[str, Any]) -> str:
    if "allowed" in schema:  # from a field's `json_schema_extra`
        return schema["allowed"]
    if "anyOf" in schema:
        return ", or ".join(map(_describe_values, schema["anyOf"]))
    if "const" in schema or "enum" in schema:
        return " or ".join(map(str, schema.get("enum") or [schema["const"]]))
    bounds = " and ".join(f"{operator} {schema[name]}" for name, operator in BOUND_OPERATORS.items() if name in schema)
    return f"{TYPE_NAMES[schema.get('type', 'object')]} {bounds}".strip()
