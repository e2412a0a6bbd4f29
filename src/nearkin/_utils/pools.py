"""Keeping objects that are slow to make, and that only one thread at a time may use."""

from collections.abc import Callable, Hashable
from typing import Any, Protocol

# Making one takes about as long as this many calls save.
CALLS_BEFORE_PREPARING = 8
_MAX_KEYS = 32


class Prepared(Protocol):
    """A task with its buffers in place."""

    def run(self, argument: Any) -> Any:
        """Give the result, or None to leave the argument to the general path."""


_NONE_IDLE: list[Prepared] = []


class PreparedPool:
    """Idle tasks by key. A thread takes one, or makes another. A copy or a pickle is empty."""

    def __init__(self) -> None:
        self._idle: dict[Hashable, list[Prepared] | None] = {}
        self._n_calls = 0

    def run(
        self, key: Any, argument: Any, prepare: Callable[[Any, Any], Prepared | None], owner: Any
    ) -> Any:
        """Run the task that ``prepare(owner, key)`` makes, if it makes one and calls are many."""
        idle = self._idle.get(key, _NONE_IDLE)
        if idle is None:
            return None
        task: Prepared | None
        try:
            task = idle.pop()
        except IndexError:
            self._n_calls += 1
            if self._n_calls <= CALLS_BEFORE_PREPARING:
                return None
            task = prepare(owner, key)
            if len(self._idle) >= _MAX_KEYS:
                self._idle = {}
            idle = self._idle.setdefault(key, None if task is None else [])
            if task is None or idle is None:
                return None
        result = task.run(argument)
        idle.append(task)
        return result

    def __reduce__(self) -> tuple[Any, ...]:
        return PreparedPool, ()
