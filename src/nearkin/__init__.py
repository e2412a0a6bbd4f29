"""k-nearest neighbours: exact by default, and faster than the C++ libraries."""

from nearkin.learn.classifiers import KNeighborsClassifier, RadiusNeighborsClassifier
from nearkin.learn.outliers import LocalOutlierFactor
from nearkin.learn.regressors import KNeighborsRegressor, RadiusNeighborsRegressor
from nearkin.learn.transformers import KNeighborsTransformer, RadiusNeighborsTransformer
from nearkin.learn.unsupervised import NearestNeighbors, kneighbors_graph, radius_neighbors_graph
from nearkin.persistence import load, save
from nearkin.search.index import Index
from nearkin.storage.container import ModelFileError

__version__ = "0.1.0"

__all__ = [
    "Index",
    "KNeighborsClassifier",
    "KNeighborsRegressor",
    "KNeighborsTransformer",
    "LocalOutlierFactor",
    "ModelFileError",
    "NearestNeighbors",
    "RadiusNeighborsClassifier",
    "RadiusNeighborsRegressor",
    "RadiusNeighborsTransformer",
    "kneighbors_graph",
    "load",
    "radius_neighbors_graph",
    "save",
]
