"""Checking the own ids and tags that a user gives, which are both called *keys*."""

from collections import Counter
from collections.abc import Callable, Iterable
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.arrays import MAX_EXACT_INTEGER, Ids
from nearkin.index.core.edits import MAX_SMALL_EDIT
from nearkin.index.validation import LISTABLE, as_array

Keys = NDArray[Any]  # Own ids or tags: int64, uint64, or objects that are text.


def _is_whole(value: object) -> bool:
    """Tell whether a value is a whole number that 64 bits hold, and that no float has rounded."""
    if isinstance(value, float | np.floating):
        return bool(abs(float(value)) < MAX_EXACT_INTEGER and value == int(value))
    return isinstance(value, Integral | np.bool_) and -(2**63) <= int(value) < 2**64


def is_one_key(values: Any) -> bool:
    """Tell one id or tag from a collection of them."""
    is_scalar = isinstance(values, str) or not isinstance(values, Iterable)
    return is_scalar or getattr(values, "ndim", None) == 0


def checked_keys(values: Any, name: str, takes_booleans: bool = False) -> Keys:
    """Copy one or several whole numbers, or texts, into a flat array. Errors call them `name`."""
    one = values[0] if type(values) is list and len(values) == 1 else values
    if type(one) is str or (type(one) in (int, np.int64) and -(2**63) <= one < 2**63):
        return np.array([one], object if type(one) is str else np.int64)  # The usual single edit.
    if not isinstance(values, (str, int, list, np.generic, np.ndarray)):
        if isinstance(values, set | frozenset):
            raise ValueError(f"{name} is a set, which has no order; pass a list.")
        if isinstance(values, LISTABLE):
            values = list(values)
        elif hasattr(values, "as_py"):  # NumPy would read an Arrow text as its bytes.
            values = values.as_py()
    keys = np.array(values, object) if isinstance(values, str | list | tuple) else as_array(values)
    if keys.ndim > 1:
        raise ValueError(f"{name} must be a flat list; got the shape {keys.shape}.")
    keys = keys.ravel()
    if not takes_booleans and len(keys) and isinstance(keys[0], bool | np.bool_):
        raise ValueError(f"{name} holds booleans; for a mask, pass index.ids[mask].")
    if keys.dtype.kind in "iub":
        return keys.astype(np.uint64 if keys.dtype == np.uint64 else np.int64)
    items = keys.tolist() if keys.dtype.kind not in "mM" else list(keys)
    kinds = set(map(type, items))
    if items and all(issubclass(kind, str) for kind in kinds):
        return np.array(list(map(str, items)), object)
    if not (kinds <= {int} and all(map(_is_whole, (min(items, default=0), max(items, default=0))))):
        odd = [one for one in items if not (isinstance(one, str) or _is_whole(one))]
        odd += [one for one in items if isinstance(one, str)]
        if odd:
            raise ValueError(f"{name} must be all whole numbers or all text; found {odd[0]!r}.")
        items = list(map(int, items))
    is_unsigned = max(items, default=0) >= 2**63
    if is_unsigned and min(items) < 0:
        raise ValueError(f"{name} mixes {min(items)} and {max(items)}, which no 64-bit type holds.")
    return np.array(items, np.uint64 if is_unsigned else np.int64)


def checked_tags(values: Any) -> Keys:
    """Do what `checked_keys` does for tags, which may also be booleans."""
    return checked_keys(values, "tags", True)


def key_hashes(keys: Keys) -> Ids:
    """Give a number for each key. It is the key's own bits, unless that is text."""
    if keys.dtype == object:
        return np.fromiter(map(hash, keys), np.int64, len(keys))
    return keys.view(np.int64)


def check_no_repeats(keys: Keys) -> None:
    """Refuse an id that is given twice."""
    if len(keys) > MAX_SMALL_EDIT:  # Sorting is several times quicker than making a set.
        hashes = np.sort(key_hashes(keys))
        if (hashes[1:] != hashes[:-1]).all():
            return
    if len(keys) > 1 and len(set(items := keys.tolist())) < len(items):
        repeated = next(key for key, count in Counter(items).items() if count > 1)
        raise ValueError(f"The id {repeated!r} is given more than once.")


def _one_for_each_row(keys: Keys, name: str, n_rows: int) -> Keys:
    if len(keys) != n_rows:
        raise ValueError(
            f"{name} must have an entry for each of the {n_rows} rows; got {len(keys)}."
        )
    return keys


def checked_own_ids(ids: Any, n_rows: int) -> Keys:
    """Check that there is an id for each of some rows, and that all differ."""
    keys = _one_for_each_row(checked_keys(ids, "ids"), "ids", n_rows)
    check_no_repeats(keys)
    return keys


def checked_labels(ids: Any, tags: Any, n_rows: int) -> tuple[Keys | None, Keys | None]:
    """Check the own ids and the tags of new rows, if they are given."""
    return (
        None if ids is None else checked_own_ids(ids, n_rows),
        None if tags is None else _one_for_each_row(checked_tags(tags), "tags", n_rows),
    )


def check_same_kind(keys: Keys, dtype: np.dtype[Any], name: str) -> None:
    """Refuse text where the index has numbers, and the other way round."""
    if len(keys) and (keys.dtype.kind == "O") != (dtype.kind == "O"):
        kind = "text" if dtype.kind == "O" else "whole numbers"
        raise ValueError(f"The index's {name} are {kind}; got {keys[:1].tolist()[0]!r}.")


def _with_top_bit(keys: Keys) -> list[int]:
    """List the first number that only one of int64 and uint64 holds, if there is such a number."""
    return list(keys[keys.astype(np.int64) < 0][:1].tolist())


def joint_dtype(
    keys: Keys, dtype: np.dtype[Any], known: Callable[[], Keys], name: str
) -> np.dtype[Any]:
    """Give the dtype that holds both new keys and the `known` ones, which are of `dtype`."""
    check_same_kind(keys, dtype, name)
    if keys.dtype == dtype or not len(keys) or not _with_top_bit(keys):
        return dtype
    if clashing := _with_top_bit(known()):
        raise ValueError(
            f"The index's {name} would mix {clashing[0]} and {_with_top_bit(keys)[0]}, which no "
            "64-bit type holds."
        )
    return keys.dtype
