"""Converting an object to its stored name and state, and back, by the table in `stored_names`."""

import pkgutil
from collections.abc import Collection, Mapping
from typing import Any, TypeVar

import numpy as np
from numpy.typing import DTypeLike, NDArray

import nearkin
from nearkin._utils.arrays import read_only
from nearkin.simd.cpu import CACHE_LINE
from nearkin.simd.loads import aligned_zeros
from nearkin.storage.stored_names import IN_FILES, IN_PICKLES, StoredClass

Class = TypeVar("Class", bound=type)

_NAMES_BY_CLASS_NAME = {entry.path.partition(":")[2]: name for name, entry in IN_PICKLES.items()}


def class_of(name: str) -> Any:
    """Import the class that a stored name stands for today."""
    return pkgutil.resolve_name(IN_PICKLES[name].path)


def name_in_files(cls: type) -> str | None:
    """Give the name of a class in model files, if they can hold it. A subclass has none."""
    name = _NAMES_BY_CLASS_NAME.get(cls.__name__)
    return name if name in IN_FILES and class_of(name) is cls else None


def check_keys(
    name: str, keys: Collection[str], required: Collection[str], allowed: Collection[str] = ()
) -> None:
    """Refuse a stored state that lacks a required key, or has one that is not allowed."""
    missing = [key for key in required if key not in keys]
    if missing:
        raise ValueError(f"The stored {name} lacks the key {missing[0]!r}.")
    unknown = [key for key in keys if key not in required and key not in allowed]
    if unknown:
        raise ValueError(f"The stored {name} has the unknown key {unknown[0]!r}.")


def check_attributes(value: Any, attributes: Collection[str], known: Collection[str]) -> None:
    """Refuse to save an object with an attribute that would be lost."""
    if unknown := sorted(set(attributes) - set(known)):
        raise TypeError(
            f"Cannot save the attribute {unknown[0]!r} of a {type(value).__name__}: a model file "
            "holds only what nearkin put there. Delete it, or pickle the model."
        )


def checked_array(name: str, value: Any, dtype: DTypeLike, *shape: int | None) -> NDArray[Any]:
    """Give a stored array as kernels take it, refusing another dtype or shape. None is any size.

    It is copied only if it does not start at a cache line, so a mapped file's stays in place.
    """
    if not (
        isinstance(value, np.ndarray)
        and value.dtype == dtype
        and value.ndim == len(shape)
        and all(wanted in (None, size) for wanted, size in zip(shape, value.shape, strict=True))
    ):
        raise ValueError(f"The stored {name} does not fit the stored rows.")
    if value.ctypes.data % CACHE_LINE or not value.flags.c_contiguous:
        aligned = aligned_zeros(value.shape, dtype)
        aligned[:], value = value, aligned
    return read_only(value.view())


def known_keys(entry: StoredClass) -> list[str]:
    """List every key that a class may be stored with."""
    return [*entry.keys.split(), *entry.fitted.split(), *entry.optional.split(), *entry.defaults]


def _to_stored(entry: StoredClass, attributes: Mapping[str, Any]) -> dict[str, Any]:
    """Give today's attributes under their stored keys, less the optional ones at their default."""
    keys = {attribute: key for key, attribute in entry.renamed.items()}
    state = {keys.get(attribute, attribute): value for attribute, value in attributes.items()}
    for key in entry.defaults.keys() & state.keys() - set(entry.keys.split()):
        default = entry.defaults[key]
        if type(state[key]) is type(default) and state[key] == default:
            del state[key]
    return state


def _from_stored(entry: StoredClass, state: Mapping[str, Any]) -> dict[str, Any]:
    """Give a state under today's attributes. Keys that are not ours pass through."""
    state = {**entry.defaults, **state}
    return {entry.renamed.get(key, key): value for key, value in state.items()}


def state_of(name: str, value: Any) -> dict[str, Any]:
    """Give an object's state, under its stored keys."""
    entry = IN_PICKLES[name]
    if entry.kind != "record":
        return dict(value.__getstate__())
    nested = getattr(value, "cvargs", {})  # Where scikit-learn's repeated splitters keep n_splits.
    attributes = [entry.renamed.get(key, key) for key in known_keys(entry)]
    values = {one: nested[one] if one in nested else getattr(value, one) for one in attributes}
    return _to_stored(entry, values)


def restore(name: str, state: Mapping[str, Any]) -> Any:
    """Make an object from what `state_of` gave, refusing an unknown or a missing key."""
    entry = IN_PICKLES[name]
    required = [key for key in entry.keys.split() if key not in entry.defaults]
    if not state.keys().isdisjoint(entry.fitted.split()):
        required += entry.fitted.split()
    check_keys(name, state, required, allowed=known_keys(entry))
    cls = class_of(name)
    if entry.kind == "record":
        return cls(**_from_stored(entry, state))
    value = cls.__new__(cls)
    value.__setstate__(state)
    return value


def _pickle_by_stored_name(cls: Any, name: str) -> None:
    """Make pickles name `cls` by its stored name, through `nearkin._unpickle`."""
    default_reduce = cls.__reduce_ex__

    def reduce(self: Any, protocol: int) -> Any:
        if type(self) is not cls:  # A user's subclass is found by its own path.
            return default_reduce(self, protocol)
        if IN_PICKLES[name].kind == "record":
            return nearkin._unpickle, (name, state_of(name, self))
        _, _, *state_and_items = default_reduce(self, max(protocol, 2))
        return nearkin._unpickle, (name,), *state_and_items

    cls.__reduce_ex__ = reduce


def _translate_state(cls: Any, entry: StoredClass) -> None:
    """Make `__getstate__` give stored keys, and `__setstate__` take them, in subclasses too."""
    get_state, set_state = cls.__getstate__, cls.__setstate__
    cls.__getstate__ = lambda self: _to_stored(entry, get_state(self))
    cls.__setstate__ = lambda self, state: set_state(self, _from_stored(entry, state))


def stored(cls: Class) -> Class:
    """Make a class of the table pickle under its stored name and keys, and not its module's path.

    The class's own `__getstate__` and `__setstate__`, if it is no record, use today's attributes.
    This is a decorator and not a base class, since a named tuple can have no base class.
    """
    name = _NAMES_BY_CLASS_NAME[cls.__name__]
    entry = IN_PICKLES[name]
    _pickle_by_stored_name(cls, name)
    if entry.kind != "record" and (entry.renamed or entry.defaults):
        _translate_state(cls, entry)
    return cls


def unpickle(name: str, state: Mapping[str, Any] | None) -> Any:
    """Make a record from its state, or an empty object for pickle to give its state to."""
    if state is not None:
        return restore(name, state)
    cls = class_of(name)
    return cls.__new__(cls)
