"""Parses YAML strictly: repeated keys are rejected, and errors give a position but never quote the text."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml
from yaml.constructor import SafeConstructor

from ..errors import UserError

MAX_NODE_COUNT = 100_000  # with aliases expanded


@contextmanager
def convert_yaml_errors(source: str) -> Iterator[None]:
    """Raise UserError for invalid YAML. PyYAML's own message quotes the line, which may contain a password."""
    try:
        yield
    except yaml.MarkedYAMLError as error:
        problems = [
            f"{text} at line {mark.line + 1}, column {mark.column + 1}" if mark else text
            for text, mark in ((error.context, error.context_mark), (error.problem, error.problem_mark))
            if text
        ]
        raise UserError(f"{source} is not valid YAML: {'; '.join(problems)}.") from None
    except yaml.reader.ReaderError as error:
        raise UserError(f"{source} is not valid YAML: {error.reason} at offset {error.position}.") from None
    except RecursionError:
        raise UserError(f"{source} is nested too deeply, or has an alias that contains itself.") from None
    except (ValueError, LookupError, AttributeError):  # from PyYAML's scalar constructors, as for 2024-13-01
        raise UserError(f"{source} is not valid YAML: a date, number or tagged value is malformed. Quote it.") from None


def compose_document(content: bytes | str, source: str) -> yaml.Node | None:
    """Return the root node of `content`, or None if it is empty. `source` names it in errors."""
    with convert_yaml_errors(source):
        root = yaml.compose(content, yaml.SafeLoader)
        for node_count, _ in enumerate(_walk_nodes(root, "", source)):
            if node_count > MAX_NODE_COUNT:
                raise UserError(f"{source} expands to more than {MAX_NODE_COUNT:,} YAML nodes.")
    return root


def compose_file(path: Path) -> yaml.MappingNode:
    """Return the top-level mapping of the file at `path`."""
    root = compose_document(path.read_bytes(), str(path))
    if root is None or root.tag.endswith(":null"):
        return yaml.MappingNode("tag:yaml.org,2002:map", [])
    if not isinstance(root, yaml.MappingNode):
        raise UserError(f"{path} must be a mapping of `name: value` settings.")
    return root


def construct_value(node: yaml.Node, source: str) -> Any:
    with convert_yaml_errors(source):
        return SafeConstructor().construct_document(node)


def list_entries(node: yaml.MappingNode, source: str) -> list[tuple[yaml.Node, yaml.Node]]:
    """Return the (key, value) nodes of a mapping, with `<<` merge keys applied."""
    with convert_yaml_errors(source):
        SafeConstructor().flatten_mapping(node)
    return list({key.value: (key, value) for key, value in node.value}.values())


def read_yaml(path: Path) -> dict[str, Any]:
    return construct_value(compose_file(path), str(path))


def build_repeated_key_error(source: str, key: str, first_line: int, second_line: int) -> UserError:
    lines = f" (lines {first_line} and {second_line})" if first_line != second_line else f" (line {first_line})"
    return UserError(f"{source} repeats the key {key!r}{lines}. Merge the two entries or remove one.")


def _walk_nodes(node: yaml.Node | None, prefix: str, source: str) -> Iterator[yaml.Node | None]:
    """Yield `node` and its descendants, rejecting keys that are repeated or are not scalars."""
    yield node
    if node and node.tag not in SafeConstructor.yaml_constructors and not node.tag.endswith((":value", ":merge")):
        raise UserError(
            f"{source}, line {node.start_mark.line + 1}: unsupported tag. Quote a value that starts with !."
        )
    if isinstance(node, yaml.SequenceNode):
        for item in node.value:
            yield from _walk_nodes(item, prefix, source)
    elif isinstance(node, yaml.MappingNode):
        key_lines: dict[str, int] = {}
        for key, value in node.value:
            line = key.start_mark.line + 1
            if not isinstance(key, yaml.ScalarNode):
                raise UserError(f"{source}, line {line}: a key must be a name, not a list or mapping.")
            if key.value in key_lines and key.value != "<<":
                raise build_repeated_key_error(source, prefix + key.value, key_lines[key.value], line)
            key_lines[key.value] = line
            yield from _walk_nodes(value, f"{prefix}{key.value}.", source)
