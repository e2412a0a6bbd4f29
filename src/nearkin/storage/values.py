"""Nested Python values as a JSON document plus a list of arrays, and back.

None, booleans, integers, text and finite floats stand for themselves. Anything else is an object
with one key, which names its kind.
"""

import base64
import datetime
import decimal
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

# Kinds that are stored as text: their class, and how to write and read it.
_AS_TEXT: dict[str, tuple[type, Callable[[Any], str], Callable[[str], Any]]] = {
    "float": (float, repr, float),
    "bytes": (bytes, lambda value: base64.b64encode(value).decode(), base64.b64decode),
    "date": (datetime.date, datetime.date.isoformat, datetime.date.fromisoformat),
    "time": (datetime.time, datetime.time.isoformat, datetime.time.fromisoformat),
    "datetime": (datetime.datetime, datetime.datetime.isoformat, datetime.datetime.fromisoformat),
    "decimal": (decimal.Decimal, str, decimal.Decimal),
}
_TEXT_KINDS = {cls: kind for kind, (cls, _, _) in _AS_TEXT.items()}


class Encoder:
    """Turns values into a document, setting their arrays aside.

    `describe` gives the class name and the state of a further object, or None if it has none.
    """

    def __init__(self, describe: Callable[[Any], tuple[str, dict[str, Any]] | None]) -> None:
        self._describe = describe
        self.arrays: list[NDArray[Any]] = []

    def encode(self, value: Any, name: str) -> Any:
        """Encode a value, which an error calls by `name`."""
        kind = type(value)
        if value is None or kind in (bool, int, str) or (kind is float and math.isfinite(value)):
            return value
        if kind in _TEXT_KINDS:
            return {_TEXT_KINDS[kind]: _AS_TEXT[_TEXT_KINDS[kind]][1](value)}
        if kind in (list, tuple, range):
            return {
                "tuple" if kind is tuple else "list": [self.encode(item, name) for item in value]
            }
        if isinstance(value, Mapping):
            return {
                "dict": [
                    [self.encode(key, name), self.encode(item, name)] for key, item in value.items()
                ]
            }
        if described := self._describe(value):
            return {
                "object": [
                    described[0],
                    {key: self.encode(item, key) for key, item in described[1].items()},
                ]
            }
        if sparse.issparse(value):
            matrix = sparse.csr_array(value)
            return {
                "csr": self.encode(
                    (matrix.data, matrix.indices, matrix.indptr, tuple(map(int, matrix.shape))),
                    name,
                )
            }
        if hasattr(kind, "__array__"):
            return self._encode_array(value, name)
        what = (
            f"the function {getattr(value, '__name__', value)}"
            if callable(value)
            else f"a {kind.__name__}"
        )
        raise TypeError(
            f"Cannot save {name!r}, which holds {what}: a model file stores data and never code. "
            "Use a built-in choice or plain values, or pickle the model."
        )

    def _encode_array(self, value: Any, name: str) -> Any:
        array = np.asarray(value)
        if array.dtype.kind in "OT":
            return {
                "objects": [list(array.shape), [self.encode(item, name) for item in array.flat]]
            }
        self.arrays.append(array)
        return {"scalar" if isinstance(value, np.generic) else "array": len(self.arrays) - 1}


def decode(
    document: Any, arrays: list[NDArray[Any]], restore: Callable[[str, dict[str, Any]], Any]
) -> Any:
    """Undo `Encoder.encode`; `restore` makes an object from its class name and state."""

    def value_of(node: Any) -> Any:
        if not isinstance(node, dict):
            return node
        ((kind, content),) = node.items()
        match kind:
            case "list" | "tuple":
                return (list if kind == "list" else tuple)(map(value_of, content))
            case "dict":
                return {value_of(key): value_of(item) for key, item in content}
            case "object":
                return restore(
                    content[0], {key: value_of(item) for key, item in content[1].items()}
                )
            case "csr":
                *parts, shape = value_of(content)
                matrix = sparse.csr_array(tuple(parts), shape)
                matrix.check_format(full_check=True)
                return matrix
            case "objects":
                return np.fromiter(map(value_of, content[1]), object).reshape(content[0])
            case "array" | "scalar":
                return arrays[content] if kind == "array" else arrays[content][()]
        return _AS_TEXT[kind][2](content)

    return value_of(document)
