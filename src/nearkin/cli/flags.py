"""How the command line writes an option that a message names (see `_utils/messages.py`)."""

import shlex
from collections.abc import Mapping

# Any other parameter's flag is its name, with hyphens.
_FLAGS = {"k": "-k", "n_neighbors": "-k", "kinds": "--kind", "costs": "--cost"}
_OFF_FLAGS = {"header": "--no-header", "day_first": "--month-first"}
# The rows that Python passes as X and Q come from files here.
_FILES = {"X": "the data", "Q": "the queries"}


def as_flag(name: str, value: object) -> str:
    """Write a parameter as its flag, followed by any value as it would be typed in a shell."""
    if name in _FILES:
        return _FILES[name]
    flag = _FLAGS.get(name, "--" + name.replace("_", "-"))
    if value is None or value is True:
        return flag
    if value is False:
        return _OFF_FLAGS[name]
    if isinstance(value, Mapping):
        return " ".join(
            as_flag("ignore", column) if kind == "ignore" else as_flag(name, f"{column}={kind}")
            for column, kind in value.items()
        )
    from nearkin.tables.display import printable  # It loads NumPy, which --help does not need.

    return f"{flag} {shlex.quote(printable(str(value)))}"
