"""Running a few short chains side by side, with no step in Python between the threads.

Waking a thread and giving it the GIL can take longer than a small search. So, as in OpenMP, a
worker that has run a chain waits for the next in a loop, for about a tenth of a millisecond.
"""

import os
import threading
from collections.abc import Sequence
from functools import cache

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.threads import submit
from nearkin.simd.atomics import compare_and_swap, load_acquire, spin_hint
from nearkin.simd.chain import Chain, run_listed
from nearkin.simd.compiler import inlined, kernel
from nearkin.simd.loads import aligned_zeros

Words = NDArray[np.int64]

MAX_CHAINS = 16
_SPINS = 4000
# A slot of the board takes a cache line: its state, a chain's address, and the count to run it on.
_SLOT, _ADDRESS, _COUNT = 8, 1, 2
_FREE, _POSTED, _TAKEN, _ANSWERED, _UNANSWERED = range(5)


@inlined
def _run_posted(board: Words) -> bool:
    """Run each chain that no other thread has taken, and tell whether there was one."""
    has_run = False
    for at in range(0, board.shape[0], _SLOT):
        if load_acquire(board, at) == _POSTED and compare_and_swap(board, at, _POSTED, _TAKEN):
            is_short = run_listed(board[at + _ADDRESS], board[at + _COUNT])
            compare_and_swap(board, at, _TAKEN, _UNANSWERED if is_short else _ANSWERED)
            has_run = True
    return has_run


@kernel
def _serve(board: Words) -> None:
    n_idle = 0
    while n_idle < _SPINS:
        n_idle = 0 if _run_posted(board) else n_idle + 1
        spin_hint()


@kernel
def _run_all(board: Words, addresses: Words, size: int, count: int) -> bool:
    n_chains = -(-count // size)
    for chain in range(1, n_chains):
        at = chain * _SLOT
        board[at + _ADDRESS] = addresses[chain]
        board[at + _COUNT] = size if chain + 1 < n_chains else count - chain * size
        compare_and_swap(board, at, _FREE, _POSTED)
    is_short = run_listed(addresses[0], size if n_chains > 1 else count)
    _run_posted(board)
    for at in range(_SLOT, n_chains * _SLOT, _SLOT):
        while load_acquire(board, at) == _TAKEN:
            spin_hint()
        is_short |= not compare_and_swap(board, at, _ANSWERED, _FREE)
        compare_and_swap(board, at, _UNANSWERED, _FREE)
    return is_short


def _new_board() -> Words:
    return aligned_zeros((MAX_CHAINS * _SLOT,), np.int64)


class _Team:
    """The workers that watch the board, which one caller at a time may use."""

    def __init__(self) -> None:
        self.board = _new_board()
        self.in_use = threading.Lock()
        self._workers: list[None] = []

    def gather(self, n_workers: int) -> None:
        for _ in range(n_workers - len(self._workers)):
            self._workers.append(None)
            submit(self._serve)

    def _serve(self) -> None:
        try:
            _serve(self.board)
        finally:
            self._workers.pop()


@cache
def _team() -> _Team:
    team = _Team()
    _serve(team.board)  # Compiles it here, and not on a thread that may outlive the program.
    return team


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_team.cache_clear)


class ParallelChains:
    """Chains for consecutive blocks of `size` items. `run` is as for one `Chain` over them all."""

    def __init__(self, chains: Sequence[Chain], size: int) -> None:
        self._chains, self._size = chains, size
        self._addresses = np.array([chain.address for chain in chains], np.int64)
        self._unwatched_board = _new_board()

    def run(self, count: int) -> bool:
        """Run the chains on the first items, and tell whether any left some unanswered."""
        team = _team()
        if team.in_use.locked():  # Other callers keep the cores busy.
            return _run_all(self._unwatched_board, self._addresses, self._size, count)
        with team.in_use:
            team.gather((count - 1) // self._size)
            return _run_all(team.board, self._addresses, self._size, count)
