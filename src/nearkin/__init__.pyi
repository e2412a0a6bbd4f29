from . import diagnostics as diagnostics
from . import distributed as distributed
from . import plot as plot
from .auto.estimators import AutoClassifier as AutoClassifier
from .auto.estimators import AutoRegressor as AutoRegressor
from .diagnostics.thinning import condense as condense
from .diagnostics.thinning import edit as edit
from .learn.classifiers import KNeighborsClassifier as KNeighborsClassifier
from .learn.classifiers import RadiusNeighborsClassifier as RadiusNeighborsClassifier
from .learn.explanation import Explanation as Explanation
from .learn.hashing import LSHClassifier as LSHClassifier
from .learn.hashing import LSHRegressor as LSHRegressor
from .learn.outliers import LocalOutlierFactor as LocalOutlierFactor
from .learn.regressors import KNeighborsRegressor as KNeighborsRegressor
from .learn.regressors import RadiusNeighborsRegressor as RadiusNeighborsRegressor
from .learn.transformers import KNeighborsTransformer as KNeighborsTransformer
from .learn.transformers import RadiusNeighborsTransformer as RadiusNeighborsTransformer
from .learn.unsupervised import NearestNeighbors as NearestNeighbors
from .learn.unsupervised import kneighbors_graph as kneighbors_graph
from .learn.unsupervised import radius_neighbors_graph as radius_neighbors_graph
from .search.index import Index as Index
from .selection.evaluation import evaluate as evaluate
from .selection.grid import KNeighborsClassifierCV as KNeighborsClassifierCV
from .selection.grid import KNeighborsRegressorCV as KNeighborsRegressorCV
from .selection.report_card import Evaluation as Evaluation
from .selection.splits import TimeSplit as TimeSplit
from .storage.container import ModelFileError as ModelFileError
from .storage.model_file import load as load
from .storage.model_file import save as save
from .storage.pickles import load_pickle as load_pickle

__version__: str
__all__: list[str]

def _unpickle(name: str, state: dict[str, object] | None = None) -> object: ...
