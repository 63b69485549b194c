"""Reads settings from YAML nodes and `--set` options, using each setting's type and recording its source location."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Union, get_args, get_origin

import yaml
from pydantic import BaseModel

from ..errors import UserError
from .documents import build_repeated_key_error, compose_document, construct_value, list_entries

# YAML 1.1 reads 010 as 8 and 1:30 as 90.
OCTAL_OR_SEXAGESIMAL = re.compile(r"[-+]?0[0-9_]+|.*:.*")
EXPONENT_NOTATION = re.compile(r"\d+(\.\d*)?[eE]\+?\d{1,2}")


@dataclass(frozen=True)
class Assignment:
    keys: tuple[str, ...]
    value: Any
    text: str | None  # the value as written, if it is a scalar
    source: str  # a file's path, or "--set"
    line: int | None = None


def get_fields(schema: Any) -> Mapping[str, Any]:
    """Return the type of each setting in `schema`: a pydantic model, or a mapping from names to types."""
    if isinstance(schema, Mapping):
        return schema
    for member in _list_union_members(schema):
        if isinstance(member, type) and issubclass(member, BaseModel):
            return {name: field.annotation for name, field in member.model_fields.items()}
    return {}


def read_assignments(
    node: yaml.Node, schema: Any, source: str, keys: tuple[str, ...] = (), has_lines: bool = True
) -> list[Assignment]:
    """Flatten `node`, the value at `keys` in `schema`. Reject a duplicate setting, in dotted or nested form."""
    assignments, leaf_lines, group_lines = [], dict[tuple[str, ...], int](), dict[tuple[str, ...], int]()
    for leaf_keys, leaf, line in _flatten_node(node, schema, source, keys, 1):
        groups = [leaf_keys[:length] for length in range(1, len(leaf_keys))]
        for conflict, lines in [(leaf_keys, group_lines), *((key, leaf_lines) for key in [leaf_keys, *groups])]:
            if conflict in lines:
                raise build_repeated_key_error(source, ".".join(conflict), lines[conflict], line)
        leaf_lines[leaf_keys] = line
        group_lines.update(dict.fromkeys(groups, line))
        value = _convert_leaf(leaf, _get_types(schema, leaf_keys), source)
        text = leaf.value if isinstance(leaf, yaml.ScalarNode) else None
        if leaf_keys:
            assignments.append(Assignment(leaf_keys, value, text, source, line if has_lines else None))
    return assignments


def parse_overrides(overrides: Sequence[str], schema: Any) -> list[Assignment]:
    """Parse `KEY=VALUE` options. VALUE is YAML, except that the unquoted value of a string setting is literal."""
    assignments = []
    for override in overrides:
        key, equals, text = (part.strip() for part in override.partition("="))
        if not (key and equals):
            raise UserError(f"--set takes KEY=VALUE, not {override!r}.")
        keys, source = _split_key(schema, (), key), f"--set {key}"
        node: yaml.Node | None
        if _is_string(_get_types(schema, keys)) and not text.startswith(("'", '"')):
            node = yaml.ScalarNode(yaml.SafeLoader("").resolve(yaml.ScalarNode, text, (True, False)), text)
        else:
            node = compose_document(text, source)
        node = node or yaml.ScalarNode("tag:yaml.org,2002:null", "")
        assignments += read_assignments(node, schema, "--set", keys, has_lines=False)
    return assignments


def apply_assignments(settings: Mapping[str, Any], assignments: Iterable[Assignment]) -> dict[str, Any]:
    """Return a copy of the nested `settings` with `assignments` applied in order."""
    result = dict(settings)
    for assignment in assignments:
        *groups, name = assignment.keys
        parent = result
        for group in groups:
            child = dict(parent[group]) if isinstance(parent.get(group), Mapping) else {}
            parent[group], parent = child, child
        if assignment.value != {} or not isinstance(parent.get(name), Mapping):
            parent[name] = assignment.value
    return result


def _flatten_node(
    node: yaml.Node, schema: Any, source: str, keys: tuple[str, ...], line: int
) -> Iterator[tuple[tuple[str, ...], yaml.Node, int]]:
    if not (isinstance(node, yaml.MappingNode) and node.value):
        yield keys, node, line
        return
    for key, value in list_entries(node, source):
        yield from _flatten_node(value, schema, source, _split_key(schema, keys, key.value), key.start_mark.line + 1)


def _split_key(schema: Any, keys: tuple[str, ...], key: str) -> tuple[str, ...]:
    """Append `key` to `keys`, split at each dot that follows a group. A reward term's import path keeps its dots."""
    group, dot, remainder = key.partition(".")
    if keys[-1:] == ("reward_arguments",) and (match := re.fullmatch(r"((?:[^:]*:)?[^.:]+)\.([^:]+)", key)):
        return (*keys, *match.groups())
    group_schema = get_fields(_get_schema(schema, keys)).get(group)
    if dot and (get_fields(group_schema) or get_origin(group_schema) is dict):
        return _split_key(schema, (*keys, group), remainder)
    return (*keys, key)


def _get_schema(schema: Any, keys: tuple[str, ...]) -> Any:
    """Return the type of the setting at `keys`, or None if there is no such setting."""
    for key in keys:
        schema = get_args(schema)[1] if get_origin(schema) is dict else get_fields(schema).get(key)
    return schema


def _get_types(schema: Any, keys: tuple[str, ...]) -> list[Any]:
    return _list_union_members(_get_schema(schema, keys))


def _list_union_members(annotation: Any) -> list[Any]:
    if get_origin(annotation) is Annotated:
        return _list_union_members(get_args(annotation)[0])
    if get_origin(annotation) in (Union, UnionType):
        return [member for argument in get_args(annotation) for member in _list_union_members(argument)]
    return [annotation]


def _is_string(types: list[Any]) -> bool:
    return all(member in (str, Path, NoneType) for member in types)


def _convert_leaf(node: yaml.Node, types: list[Any], source: str) -> Any:
    """Return the value of `node`. Where YAML 1.1 infers a type that is not in `types`, pydantic gets the text."""
    if not isinstance(node, yaml.ScalarNode):
        return construct_value(node, source)
    tag, text = node.tag.rpartition(":")[2], node.value
    if tag == "null":
        return text if text == "~" and types == [Path] else None
    if int in types and EXPONENT_NOTATION.fullmatch(text):
        return float(text)
    is_misread = (
        tag == "timestamp"
        or (tag == "bool" and bool not in types and Any not in types)
        or (tag in ("int", "float") and OCTAL_OR_SEXAGESIMAL.fullmatch(text))
    )
    return text if is_misread or _is_string(types) else construct_value(node, source)
