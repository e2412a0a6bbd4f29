"""The `memory` parameter: what an index may hold besides its rows, and how that is shared out."""

import ctypes
import math
import re
from contextlib import suppress
from decimal import Decimal
from numbers import Real

from nearkin.algorithms.auto_select import Auto
from nearkin.algorithms.base import Algorithm, BuildParams
from nearkin.algorithms.brute.filtered import FilteredScan
from nearkin.algorithms.va_file.algorithm import VAFile, max_code_bytes
from nearkin.metrics.base import Rows
from nearkin.metrics.space import Space

# What a segment holds for each row besides its algorithm. Edits need two masks of live rows and two
# id maps: a journal's, and those of a snapshot of it. Ids are listed only if they have gaps.
EDIT_BYTES, ID_BYTES = 18, 8

_PREFIXES = "kmgt"
# "320Mb" could mean bits, and is refused. "320mb" hardly does.
_SIZE = re.compile(r"(\d+\.?\d*|\.\d+) *(?!.*[KMGT]i?b)(?i:(?:([kmgt])(i?))?b?)")


def checked_memory(memory: object) -> float:
    """Give a budget in bytes, which is infinite for None."""
    if memory is None:
        return math.inf
    if isinstance(memory, str) and (match := _SIZE.fullmatch(memory.strip())):
        number, prefix, is_binary = match.groups()
        power = _PREFIXES.index(prefix.lower()) + 1 if prefix else 0
        # In floats, "8.19MB" would fall just short of 8,190,000 bytes.
        return float(Decimal(number) * (1024 if is_binary else 1000) ** power)
    if isinstance(memory, Real) and not isinstance(memory, bool) and float(memory) >= 0:
        return float(memory)
    raise ValueError(
        f"memory must be a number of bytes, or a text such as '320MB' or '1.5GiB'; got {memory!r}."
    )


def size_text(n_bytes: float) -> str:
    """Write a size as `checked_memory` reads it, rounded up to three digits."""
    unit = 10 ** max(len(str(math.ceil(n_bytes))) - 3, 0)
    rounded = math.ceil(n_bytes / unit) * unit
    power = min((len(str(rounded)) - 1) // 3, len(_PREFIXES))
    return f"{rounded / 1000**power:g}{['', *'kMGT'][power]}B"


def release_freed_memory() -> None:
    """Have glibc give the system what a build has freed. It would keep up to 100 MB of that."""
    with suppress(AttributeError, OSError, TypeError):  # Another C library.
        ctypes.CDLL(None).malloc_trim(0)


def _max_auto_bytes(rows: Rows) -> int:
    """Bound what "auto" holds. A k-d tree has the rows again, in leaves that may be half full."""
    tree_bytes = len(rows) * (3 * rows.shape[1] * max(rows.itemsize, 4) + 32) + (1 << 16)
    return max(tree_bytes, max_code_bytes(rows, may_project=True))


def limits_exact_search(rows: Rows, max_bytes: float) -> bool:
    """Tell whether a budget may rule out the exact algorithm that "auto" would choose."""
    return math.isfinite(max_bytes) and max_bytes < _max_auto_bytes(rows)


def exact_within(rows: Rows, space: Space, params: BuildParams, max_bytes: float) -> Algorithm:
    """Give the fastest exact search that is sure to hold at most so many bytes."""
    if not limits_exact_search(rows, max_bytes):
        algorithm = Auto.build(rows, space, params)
        algorithm.max_bytes = _max_auto_bytes(rows)
        return algorithm
    for may_project in True, False:
        if params.metric.p in (1, 2) and max_code_bytes(rows, may_project) <= max_bytes:
            return VAFile(rows, params, may_project)
    return FilteredScan(rows, params, may_keep_panels=False)
