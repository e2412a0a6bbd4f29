"""A snapshot's segments shrink geometrically, and none is mostly removed rows."""

import math
from itertools import pairwise

import numpy as np
import pytest

import nearkin as nk
from nearkin.index.core.snapshot import _SIZE_RATIO

N_COLUMNS = 4096  # So wide that only a segment of up to 8 rows is merged for being small.


def random_rows(count):
    return np.random.default_rng(count).random((count, N_COLUMNS), np.float32)


def snapshot_of(n_rows):
    return nk.Index(random_rows(n_rows), algorithm="brute")._frozen._snapshot


def with_rows(snapshot, count):
    return snapshot.added(random_rows(count), snapshot.next_id + np.arange(count))


def without(snapshot, ids):
    return snapshot.edited(np.array(ids), snapshot.config.empty_rows, np.empty(0, np.int64))


def sizes(snapshot):
    return [segment.n_live for segment in snapshot.segments]


@pytest.mark.parametrize("batch_sizes", [[1], [1, 2, 30]], ids=["single rows", "mixed"])
def test_after_any_addition_each_segment_is_several_times_the_next(batch_sizes):
    snapshot = snapshot_of(400)
    n_segments = []
    for count in np.random.default_rng(0).choice(batch_sizes, 120):
        snapshot = with_rows(snapshot, count)
        for older, newer in pairwise(sizes(snapshot)):
            assert older > _SIZE_RATIO * newer
        assert len(snapshot.segments) <= 1 + math.log(snapshot.n_rows, _SIZE_RATIO)
        np.testing.assert_array_equal(snapshot.ids(), np.arange(snapshot.next_id))
        n_segments.append(len(snapshot.segments))
    assert max(n_segments) >= 3


def test_a_small_addition_leaves_a_large_segment_and_the_old_snapshot_alone():
    before = snapshot_of(400)
    after = with_rows(before, 10)
    assert sizes(before) == [400]
    assert sizes(after) == [400, 10]
    assert after.segments[0] is before.segments[0]


@pytest.mark.parametrize(("n_removed", "n_stored"), [(49, 100), (50, 50)])
def test_a_segment_is_rebuilt_once_half_of_it_is_removed(n_removed, n_stored):
    (segment,) = without(snapshot_of(100), np.arange(n_removed)).segments
    assert segment.n_live == 100 - n_removed
    assert len(segment.ids) == n_stored


def test_a_segment_with_no_live_row_is_dropped():
    snapshot = with_rows(snapshot_of(100), 10)
    assert sizes(without(snapshot, np.arange(100, 110))) == [100]


def test_joined_duplicate_sets_outlast_only_the_edits_that_leave_them_alone():
    index = nk.Index(np.repeat(np.arange(100.0), 100)[:, None], algorithm="brute")
    index.add(np.repeat(np.arange(21.0), 100)[:, None])
    before = index._frozen._snapshot
    joined = before.duplicate_sets
    assert len(joined.representatives) == 121
    assert len(without(before, [0]).duplicate_sets.members) == len(joined.members) - 1
    after = before.added(np.array([[0.5]]), np.array([before.next_id]))
    after = after.added(np.array([[1.5]]), np.array([after.next_id]))
    assert after.duplicate_sets is joined
