"""Nested Python values as a JSON document plus a list of arrays, and back.

None, booleans, integers, text and finite floats stand for themselves. Anything else is an object
with one key: a tag that names its type.
"""

import base64
import datetime
import decimal
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearkin._utils import sparse
from nearkin._utils.lazy_rows import LazyRows


class _TextCodec(NamedTuple):
    """How the values of one class are stored as text."""

    cls: type
    write: Callable[[Any], str]
    read: Callable[[str], Any]


_TEXT_CODECS = {
    "float": _TextCodec(float, repr, float),
    "bytes": _TextCodec(bytes, lambda value: base64.b64encode(value).decode(), base64.b64decode),
    "date": _TextCodec(datetime.date, datetime.date.isoformat, datetime.date.fromisoformat),
    "time": _TextCodec(datetime.time, datetime.time.isoformat, datetime.time.fromisoformat),
    "datetime": _TextCodec(
        datetime.datetime, datetime.datetime.isoformat, datetime.datetime.fromisoformat
    ),
    "decimal": _TextCodec(decimal.Decimal, str, decimal.Decimal),
}
_TEXT_TAGS = {codec.cls: tag for tag, codec in _TEXT_CODECS.items()}


class Encoder:
    """Turns values into a document, setting their arrays aside.

    `describe` gives the stored name and the state of an object, or None if its class is not stored.
    An encoder belongs to one call of `save`.
    """

    def __init__(self, describe: Callable[[Any], tuple[str, dict[str, Any]] | None]) -> None:
        self._describe = describe
        self.arrays: list[NDArray[Any] | LazyRows] = []

    def encode(self, value: Any, name: str) -> Any:
        """Encode a value, whose `name` is for error messages."""
        cls = type(value)
        if value is None or cls in (bool, int, str) or (cls is float and math.isfinite(value)):
            return value
        if cls in _TEXT_TAGS:
            tag = _TEXT_TAGS[cls]
            return {tag: _TEXT_CODECS[tag].write(value)}
        if cls in (list, tuple, range):
            tag = "tuple" if cls is tuple else "list"
            return {tag: [self.encode(item, name) for item in value]}
        if isinstance(value, Mapping):
            return {"dict": [self._encode_pair(key, item, name) for key, item in value.items()]}
        if described := self._describe(value):
            class_name, state = described
            encoded = {key: self.encode(item, key) for key, item in state.items()}
            return {"object": [class_name, encoded]}
        if sparse.issparse(value):
            matrix = sparse.csr_array(value)
            shape = tuple(map(int, matrix.shape))
            return {"csr": self.encode((matrix.data, matrix.indices, matrix.indptr, shape), name)}
        if cls is LazyRows:
            self.arrays.append(value)
            return {"array": len(self.arrays) - 1}
        if hasattr(cls, "__array__"):
            return self._encode_array(value, name)
        raise _cannot_save(value, name)

    def _encode_pair(self, key: Any, item: Any, name: str) -> list[Any]:
        """Encode an entry of a dict. Outside any object, a value is called by its innermost key."""
        own_name = name if name or isinstance(item, Mapping) else str(key)
        return [self.encode(key, name), self.encode(item, own_name)]

    def _encode_array(self, value: Any, name: str) -> Any:
        array = np.asarray(value)
        if array.dtype.kind in "OT":  # Objects, or strings of variable width.
            items = [self.encode(item, name) for item in array.flat]
            return {"objects": [list(array.shape), items]}
        self.arrays.append(array)
        tag = "scalar" if isinstance(value, np.generic) else "array"
        return {tag: len(self.arrays) - 1}


def _cannot_save(value: Any, name: str) -> TypeError:
    if callable(value):
        what = f"the function {getattr(value, '__name__', value)}"
    else:
        what = f"a {type(value).__name__}"
    return TypeError(
        f"Cannot save {name!r}, which holds {what}: a model file stores data and never code. "
        "Use a named choice or built-in Python values, or pickle the model."
    )


def decode(
    document: Any, arrays: list[NDArray[Any]], restore: Callable[[str, dict[str, Any]], Any]
) -> Any:
    """Undo `Encoder.encode`; `restore` makes an object from its class name and state."""

    def value_of(node: Any) -> Any:
        if not isinstance(node, dict):
            return node
        ((tag, content),) = node.items()
        match tag:
            case "list":
                return list(map(value_of, content))
            case "tuple":
                return tuple(map(value_of, content))
            case "dict":
                return {value_of(key): value_of(item) for key, item in content}
            case "object":
                class_name, state = content
                return restore(class_name, {key: value_of(item) for key, item in state.items()})
            case "csr":
                *csr_arrays, shape = value_of(content)
                matrix = sparse.csr_array(tuple(csr_arrays), shape)
                matrix.check_format(full_check=True)
                return matrix
            case "objects":
                shape, items = content
                return np.fromiter(map(value_of, items), object).reshape(shape)
            case "array":
                return arrays[content]
            case "scalar":
                return arrays[content][()]
        return _TEXT_CODECS[tag].read(content)

    return value_of(document)
