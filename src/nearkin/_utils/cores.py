"""How many cores this process may use.

joblib can tell that too, but importing it would add a tenth to a short process.
"""

import contextlib
import math
import os
from functools import cache
from pathlib import Path

_CONTROL_GROUPS = Path("/sys/fs/cgroup")
# The files that hold a container's CPU time and its period, under cgroup v2 and v1.
_QUOTA_FILES = ["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]


def _cpu_quota() -> float:
    """Give the cores' worth of time that a container is allowed."""
    for names in _QUOTA_FILES:
        with contextlib.suppress(OSError, ValueError):  # No limit is written as "max" or -1.
            text = " ".join((_CONTROL_GROUPS / name).read_text() for name in names)
            time, period = map(int, text.split())
            if time > 0 and period > 0:
                return math.ceil(time / period)
    return math.inf


@cache
def usable_cores() -> int:
    """Count the cores that the process's affinity and its container's quota allow."""
    has_affinity = hasattr(os, "sched_getaffinity")
    count = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1
    return int(min(count, _cpu_quota()))
