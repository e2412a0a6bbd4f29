"""A chain calls its kernels in turn, on the arguments that it was given."""

import gc
from functools import partial

import numpy as np
import pytest

from nearkin.simd.chain import Chain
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
