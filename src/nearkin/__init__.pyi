from . import diagnostics as diagnostics
from . import distributed as distributed
from . import plot as plot
from .auto.classifier import AutoClassifier as AutoClassifier
from .auto.outliers.detector import AutoOutlierDetector as AutoOutlierDetector
from .auto.regressor import AutoRegressor as AutoRegressor
from .estimators.centroids import NearestCentroid as NearestCentroid
from .estimators.density.kernel_density import KernelDensity as KernelDensity
from .estimators.impute.imputer import KNNImputer as KNNImputer
from .estimators.lsh import LSHClassifier as LSHClassifier
from .estimators.lsh import LSHRegressor as LSHRegressor
from .estimators.nca import (
    NeighborhoodComponentsAnalysis as NeighborhoodComponentsAnalysis,
)
from .estimators.neighbors.classifiers import KNeighborsClassifier as KNeighborsClassifier
from .estimators.neighbors.classifiers import RadiusNeighborsClassifier as RadiusNeighborsClassifier
from .estimators.neighbors.editing import condense as condense
from .estimators.neighbors.editing import edit as edit
from .estimators.neighbors.graphs import KNeighborsTransformer as KNeighborsTransformer
from .estimators.neighbors.graphs import (
    RadiusNeighborsTransformer as RadiusNeighborsTransformer,
)
from .estimators.neighbors.graphs import kneighbors_graph as kneighbors_graph
from .estimators.neighbors.graphs import radius_neighbors_graph as radius_neighbors_graph
from .estimators.neighbors.graphs import sort_graph_by_row_values as sort_graph_by_row_values
from .estimators.neighbors.outliers import LocalOutlierFactor as LocalOutlierFactor
from .estimators.neighbors.regressors import KNeighborsRegressor as KNeighborsRegressor
from .estimators.neighbors.regressors import RadiusNeighborsRegressor as RadiusNeighborsRegressor
from .estimators.neighbors.unsupervised import NearestNeighbors as NearestNeighbors
from .estimators.trees import BallTree as BallTree
from .estimators.trees import KDTree as KDTree
from .explain.explanation import Explanation as Explanation
from .index.index import Index as Index
from .joining.join import join as join
from .model_selection.evaluation.nested import evaluate as evaluate
from .model_selection.evaluation.result import Evaluation as Evaluation
from .model_selection.search_cv import KNeighborsClassifierCV as KNeighborsClassifierCV
from .model_selection.search_cv import KNeighborsRegressorCV as KNeighborsRegressorCV
from .model_selection.splits.cv_splits import TimeSplit as TimeSplit
from .storage.container import ModelFileError as ModelFileError
from .storage.model_file import load as load
from .storage.model_file import save as save
from .storage.pickles import load_pickle as load_pickle

__version__: str
__all__: list[str]

def _unpickle(name: str, state: dict[str, object] | None = None) -> object: ...
