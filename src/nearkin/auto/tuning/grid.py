"""The sets of parameters that tuning tries on each embedding."""

from itertools import product
from typing import Any

from scipy import sparse

from nearkin.auto.ensemble import Softmax
from nearkin.auto.tuning.blending import costs, price_of_time
from nearkin.predict.predict import PredictParams
from nearkin.predict.weights import Weighting

_KS: dict[Weighting, tuple[int, ...]] = {
    "distance_squared": (1, 2, 3, 5, 8, 12, 20, 40, 80, 128),
    "tricube": (3, 8, 20, 50, 128),
}
_NETWORK_KS: dict[Weighting, tuple[int, ...]] = {
    "distance_squared": (3, 8, 20, 48, 128),
    **{Softmax(sharpness): (20, 48, 128) for sharpness in (1.0, 2.0, 3.5)},
}
_LINEAR_FITS = [
    PredictParams(k, "tricube", "linear", ridge)
    for k, ridge in product((16, 40, 100, 200), (0.3, 3.0))
]
_NETWORK_LINEAR_FITS = [
    PredictParams(20, "tricube", "linear", 0.3),
    PredictParams(48, Softmax(2.0), "linear", 1.0),
    PredictParams(128, Softmax(1.0), "linear", 1.0),
]
_MAX_LINEAR_VALUES = 1 << 16  # Neighbours times coordinates.
_MAX_LINEAR_PRICE = 0.01  # A costlier fit would seldom be chosen, and takes long to try.


def param_grid(
    points: Any, is_network: bool, average: str | None, fits: bool
) -> list[PredictParams]:
    """List the parameters for embedded rows: under an `average` if given, and any linear `fits`."""
    grid = []
    if average is not None:
        for weights, ks in (_NETWORK_KS if is_network else _KS).items():
            grid += [PredictParams(k, weights, average, 1.0) for k in ks]
    if fits and not sparse.issparse(points):
        linear = _NETWORK_LINEAR_FITS if is_network else _LINEAR_FITS
        price = price_of_time(points.shape[0])
        grid += [
            params
            for params in linear
            if params.n_neighbors == linear[0].n_neighbors
            or (
                params.n_neighbors * points.shape[1] <= _MAX_LINEAR_VALUES
                and price * costs(points, params, is_network)[1] <= _MAX_LINEAR_PRICE
            )
        ]
    return grid
