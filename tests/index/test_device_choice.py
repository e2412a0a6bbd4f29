"""An index refuses a device that cannot run its search."""

import pytest

import nearkin as nk


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"device": "gpu"}, "'cpu', 'cuda'"),
        ({"device": "cuda", "metric": "manhattan"}, "Euclidean or cosine"),
    ],
)
def test_what_no_device_does_is_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        nk.Index([[0]], **arguments)
