"""A chain calls its kernels in turn, on the arguments that it was given."""

import gc
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest

from nearkin.simd.chain import MAX_CHAINS, Chain, ParallelChains
from nearkin.simd.compiler import kernel


@kernel
def add_to(values, amounts, count):
    for at in range(count):
        values[at] += amounts[0] * amounts[1]


@kernel
def exceeds(values, limit, count):
    return values[count - 1] > limit


@kernel
def give_count(values, count):
    return count


def test_kernels_run_in_turn_until_one_is_true():
    first, second = np.zeros(3), np.zeros(3, np.int32)
    steps = partial(add_to, first, (2, 0.5)), partial(exceeds, first, 1.5)
    chain = Chain([*steps, partial(add_to, second, np.array([3, 4]))])
    gc.collect()
    assert [chain.run(2), chain.run(2), chain.run(3)] == [False, True, False]
    assert (first.tolist(), second.tolist()) == ([3, 3, 1], [24, 24, 12])


def test_a_kernel_that_gives_a_value_is_refused():
    with pytest.raises(TypeError, match="give_count"):
        Chain([partial(give_count, np.zeros(1))])


@kernel
def count_up(values, stop_at, count):
    for at in range(count):
        values[at] += 1
    return values[0] == stop_at[0]


def counting_chains(n_chains, size):
    """Give chains that add 1 to their items, and stop when their first reaches its `stop_at`."""
    values, stop_at = np.zeros((n_chains, size), np.int64), np.full((n_chains, 1), -1)
    chains = [Chain([partial(count_up, *own)]) for own in zip(values, stop_at, strict=True)]
    return ParallelChains(chains, size), values, stop_at


@pytest.mark.boundscheck
@pytest.mark.parametrize("n_chains", [2, 5, MAX_CHAINS])
def test_parallel_chains_run_each_item_once_and_report_any_that_stops(n_chains):
    chains, values, stop_at = counting_chains(n_chains, 3)
    expected = np.zeros(values.size, np.int64)
    for count in np.random.default_rng(0).integers(1, values.size + 1, 300).tolist():
        assert not chains.run(count)
        expected[:count] += 1
        np.testing.assert_array_equal(values.ravel(), expected)
    for stopping in range(n_chains):
        stop_at[stopping] = values[stopping, 0] + 1
        assert chains.run(values.size)
        assert not chains.run(values.size)


def test_callers_on_several_threads_get_their_own_parallel_chains_run():
    def run_many(n_chains):
        chains, values, _ = counting_chains(n_chains, 500)
        for done in range(1, 1500):
            assert not chains.run(values.size)
            assert values[:, -1].tolist() == [done] * n_chains

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(run_many, [2, 3, 4, 7]))
