"""Ids that the user chose. Inside an index, a row's id is still the order in which it was added."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, KeysView, ValuesView
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.arrays import MAX_EXACT_INTEGER, Ids
from nearkin._utils.threads import ProcessLock
from nearkin.index.core.frozen import FrozenIndex
from nearkin.index.id_table import IdTable

Keys = NDArray[Any]  # Own ids or tags: int64, uint64, or objects that are text.


def _is_whole(value: Any) -> bool:
    if isinstance(value, float | np.floating):
        return bool(abs(float(value)) < MAX_EXACT_INTEGER and value == int(value))
    return isinstance(value, Integral | np.bool_) and -(2**63) <= int(value) < 2**64


def is_one_key(values: Any) -> bool:
    """Tell one id or tag from a collection of them."""
    is_scalar = isinstance(values, str) or not isinstance(values, Iterable)
    return is_scalar or getattr(values, "ndim", None) == 0


def checked_keys(values: Any, name: str) -> Keys:
    """Give one or several whole numbers, or texts, as a flat array of our own."""
    if not isinstance(values, (str, int, list, np.generic, np.ndarray)):
        if isinstance(values, set | frozenset):
            raise ValueError(f"{name} is a set, which has no order; pass a list.")
        if isinstance(values, range | KeysView | ValuesView | Iterator):
            values = list(values)
        elif hasattr(values, "as_py"):  # NumPy would read an Arrow text as its bytes.
            values = values.as_py()
    keys = np.array(values, object if isinstance(values, list | tuple) else None, ndmin=1)
    if keys.ndim > 1:
        raise ValueError(f"{name} must be a flat list; got the shape {keys.shape}.")
    if name == "ids" and len(keys) and isinstance(keys[0], bool | np.bool_):
        raise ValueError("ids holds booleans; for a mask, pass index.ids[mask].")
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


def check_same_kind(keys: Keys, dtype: np.dtype[Any], name: str) -> None:
    """Refuse text where the index has numbers, and the other way round."""
    if len(keys) and (keys.dtype.kind == "O") != (dtype.kind == "O"):
        kind = "text" if dtype.kind == "O" else "whole numbers"
        raise ValueError(f"The index's {name} are {kind}; got {keys[:1].tolist()[0]!r}.")


def _with_top_bit(keys: Keys) -> list[int]:
    """Give a number that int64 and uint64 do not both hold, if there is one."""
    return list(keys[keys.astype(np.int64) < 0][:1].tolist())


def joint_dtype(
    keys: Keys, dtype: np.dtype[Any], known: Callable[[], Keys], name: str
) -> np.dtype[Any]:
    """Give the dtype that holds new keys and the `known` ones, which are of `dtype`."""
    check_same_kind(keys, dtype, name)
    if keys.dtype == dtype or not len(keys) or not _with_top_bit(keys):
        return dtype
    if clashing := _with_top_bit(known()):
        raise ValueError(
            f"The index's {name} would mix {clashing[0]} and {_with_top_bit(keys)[0]}, which no "
            "64-bit type holds."
        )
    return keys.dtype


def check_no_repeats(keys: Collection[Any]) -> None:
    """Refuse an id that is given twice."""
    if len(set(keys)) < len(keys):
        repeated = next(key for key, count in Counter(keys).items() if count > 1)
        raise ValueError(f"The id {repeated!r} is given more than once.")


class OwnIds(IdTable):
    """The user's id for each of the index's."""

    def keys_of(self, ids: Ids) -> Keys:
        """Give the user's ids."""
        return self.columns[0][ids] if self.ids_are_slots else self.of_ids(ids)[0]

    def with_keys(self, ids: Ids, keys: Keys) -> "OwnIds":
        """Add the user's ids of new rows."""
        known = self.columns[0][: self.size]
        dtype = joint_dtype(keys, known.dtype, lambda: known, "ids")
        is_alike = dtype == known.dtype
        table = self if is_alike else self.of(self.all_ids[: self.size], known.astype(dtype))
        return table.appended(ids, keys.astype(dtype))


class IdDirectory:
    """Finds rows by their own ids. It reads each `OwnIds` of one index only where that is new.

    An entry may be out of date, so the index has the last word on whether its row is there.
    """

    def __init__(self) -> None:
        self._id_by_key: dict[Any, int] = {}
        self._next_id = 0
        self._lock = ProcessLock()

    def _find(
        self, own_ids: OwnIds, index: FrozenIndex, keys: Keys
    ) -> tuple[Ids, NDArray[np.bool_]]:
        with self._lock():
            if len(self._id_by_key) > 2 * own_ids.size:  # Most entries are of removed rows.
                self._id_by_key, self._next_id = {}, 0
            ids = own_ids.all_ids[: own_ids.size]
            new = slice(np.searchsorted(ids, self._next_id), len(ids))
            pairs = zip(own_ids.columns[0][new].tolist(), ids[new].tolist(), strict=True)
            self._id_by_key.update(pairs)
            self._next_id = max(self._next_id, index.next_id)
            found = np.array([self._id_by_key.get(key, -1) for key in keys.tolist()], np.int64)
        return found, index.holds(found)

    def look_up(self, own_ids: OwnIds, index: FrozenIndex, keys: Keys) -> Ids:
        """Give the index's id for each of the user's, refusing an unknown one."""
        ids, is_held = self._find(own_ids, index, keys)
        if not is_held.all():
            raise ValueError(f"No row has the id {keys[~is_held].tolist()[0]!r}.")
        return ids

    def check_unused(self, own_ids: OwnIds, index: FrozenIndex, keys: Keys) -> None:
        """Refuse an id that a row has already."""
        _, is_held = self._find(own_ids, index, keys)
        if is_held.any():
            used = keys[is_held].tolist()[0]
            raise ValueError(f"A row has the id {used!r} already; use update to replace it.")
