"""Lists and objects that JSON, Python or NumPy serialized into one string, such as a CSV cell."""

import ast
import json
import re
import warnings
from contextlib import suppress
from typing import Any

# The closing quote is optional, so that an unterminated string is scanned only once.
STRING = r"""(?:'(?:[^'\\]|\\.)*+'?+|"(?:[^"\\]|\\.)*+"?+)"""
CONSTRUCTOR = r"(?:np\.|numpy\.)?(?:array|list|str_)\("
CONTAINER_START = re.compile(
    rf"(?:[\[({{]\s*|{CONSTRUCTOR})++(?:[ub]?['\"]|(?:None|null|nan|-?[\d.]+)(?:,\s*|\s+)['\"]|(?:None|null|nan)?[\]}}])"
)
# Captions that start with a bracket but are not containers: `["Stop"] on a sign`, `("Stop" in red) on a sign`.
PROSE_START = re.compile(rf"[\[{{]{STRING}?[\]}}]\W*\w|\((?!\s*{STRING}\s*,)")
CODE_FENCE = re.compile(r"```(?:json|python)?\s*([\[{].*)```", re.DOTALL)
# A token, and the whitespace after it where NumPy's str() omits the comma before the next item.
TOKEN = re.compile(rf"({STRING}|[\])}}]|[\w.]+)(\s+(?=[^\s,:\])}}])|(?<=['\"])(?=['\"]))?", re.DOTALL)
CONSTANTS = {"nan": None, "NaN": None, "null": None, "true": True, "false": False}


class CellError(ValueError):
    """A value cannot be read as captions. The caller adds its location to the message."""


def parse_container(text: str) -> Any:
    """Return the list or dict that `text` serializes, or `text` itself if it is prose. Nothing is evaluated."""
    source = text.strip()
    if source.startswith("`") and (fenced := CODE_FENCE.fullmatch(source)):
        source = fenced[1].strip()
    if not CONTAINER_START.match(source):
        return text
    with suppress(ValueError, RecursionError):
        return json.loads(source, strict=False)
    try:
        with warnings.catch_warnings(action="ignore"):  # invalid escape sequences
            return convert_node(ast.parse(TOKEN.sub(insert_comma, source), mode="eval").body)
    except CellError:
        raise
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        if PROSE_START.match(source):
            return text
        raise CellError("is an incomplete or malformed list or object. Correct its quotes and brackets.") from None


def insert_comma(token: re.Match[str]) -> str:
    if token[2] == "":
        raise ValueError("adjacent strings, which Python would concatenate")
    return token[1] + ("," if token[2] else "")


def convert_node(node: ast.expr | None) -> Any:
    """Extend `ast.literal_eval` to NumPy's constructors and JSON's constants."""
    match node:
        case ast.Constant(value=value) if value is ...:
            raise CellError("is an array printed with '...' for some of its items. Convert it with tolist() first.")
        case ast.Constant(value=bytes(value)):
            return value.decode()
        case ast.Constant(value=value) | ast.UnaryOp(operand=ast.Constant(value=float(value) | int(value))):
            return value  # no number is read as a caption, so its sign is irrelevant
        case ast.Name(id=name) if name in CONSTANTS:
            return CONSTANTS[name]
        case ast.List(elts=items) | ast.Tuple(elts=items) | ast.Set(elts=items):
            return [convert_node(item) for item in items]
        case ast.Dict(keys=keys, values=values):
            return {str(convert_node(key)): convert_node(value) for key, value in zip(keys, values)}
        case ast.Call(args=[argument]):  # array([...], dtype=object), np.str_('...'), np.float32(0.5)
            return convert_node(argument)
    raise ValueError("not a literal")
