"""Whether k-NN is right for some data.

Every function samples large data by a hash of row content. It takes arrays and sparse matrices as
they are. The numbers of a data frame are standardised, and its categories one-hot encoded. But
`outliers` and `suspect_labels` check every row, and by default read it as the Auto models do.
"""

from nearkin.diagnostics.curves import bias_variance, learning_curve, validation_curve
from nearkin.diagnostics.geometry import concentration, hubness, intrinsic_dimension
from nearkin.diagnostics.outlier_rows import outliers
from nearkin.diagnostics.overlap import bayes_error_bounds, class_overlap
from nearkin.diagnostics.suspect_rows import suspect_labels
from nearkin.diagnostics.verdict import Diagnosis, diagnose

__all__ = [
    "Diagnosis",
    "bayes_error_bounds",
    "bias_variance",
    "class_overlap",
    "concentration",
    "diagnose",
    "hubness",
    "intrinsic_dimension",
    "learning_curve",
    "outliers",
    "suspect_labels",
    "validation_curve",
]
