"""The format of saved files: an uncompressed .npz of plain arrays, and JSON that says how they fit together.

The JSON is a tree of *nodes*. A node is a JSON scalar that stands for itself, or a dict whose "type" is "array",
"list", "tuple", "dict" or the name of a class. docs/files.md has the details, and the history of the versions.
"""

from .. import basis, kernels
from .._inference.beliefs import Separate
from .._inference.model import Model
from .._inference.tuning.tune import TuneResult
from .._inference.weights.least_squares import LeastSquaresFit
from .._inference.weights.posterior import Posterior
from .._inference.weights.ridge_path import RidgePath
from .._spaces.shares import Exponentiated, Shares
from ..basis._compose import Chained
from ..basis._function import ScalarFunction
from ..design._terms import Terms
from ..gaussian import Gaussian
from ..kernels._core import OnColumns
from ..kernels._inducing import Inducing
from ..kernels._tasks import TaskMeans
from ..tables._classes import Classes
from ..tables._schema import Schema
from . import version_2

# The JSON names its format and version, and may be no longer than this.
FORMAT = "jaxlinreg"
VERSION = 7
MAX_METADATA_BYTES = 2**26

# These are the classes that can be saved, with the attributes that are saved of each. A file drops a name's leading
# underscore. This table is the file format, so renaming a class or a field in it needs a new VERSION and a migration.
FIELDS: dict[type, tuple[str, ...]] = {
    Model: (
        "basis", "kernel", "alpha", "beta", "prior", "prior_mean", "fixed", "_classes", "_result_dtype",
        "_float64_columns", "_label_range",
    ),
    Classes: ("values", "temperature", "threshold"),
    Posterior: ("model", "mean", "factor", "ok", "_remainder"),
    Separate: ("outputs", "names", "lead"),
    LeastSquaresFit: ("basis", "weights", "noise_variance", "rms_error", "r_squared", "ok", "_root", "_middle"),
    RidgePath: ("ridges", "weights", "rms_error", "loo_error", "ok"),
    TuneResult: ("model", "log_evidence", "converged", "num_steps", "ok", "warp"),
    Gaussian: ("mean", "covariance"),
    basis.Identity: (),
    basis.Constant: (),
    basis.Polynomial: ("degree",),
    basis.Legendre: ("degree",),
    basis.RBF: ("centers", "width"),
    basis.Fourier: ("order", "period"),
    basis.RandomFourier: ("frequencies", "phases", "width"),
    basis.Wavelet: ("levels", "family"),
    basis.Concat: ("bases",),
    basis.Rescaled: ("basis", "shift", "scale"),
    basis.Mixture: ("degree",),
    Terms: ("names", "levels", "mixture", "pairs", "owners", "codes", "shift", "coding", "input_schema"),
    basis.Nystrom: ("centers", "width", "nu"),
    basis.Function: ("positive", "tokens"),
    ScalarFunction: ("positive", "tokens"),
    basis.Gradient: ("key", "n_features", "tokens"),
    basis.Linear: ("width", "codes", "shares", "categories"),
    basis.Matern: ("centers", "width", "frequencies", "categorical", "nugget"),
    basis.SparseMatern: ("centers", "width", "frequencies", "categorical", "nugget", "flag_variances"),
    basis.Filled: ("basis", "values", "flagged"),
    basis.Bent: ("basis", "low", "span", "bend"),
    basis.Columns: ("basis", "positions"),
    basis.Encoded: ("basis", "schema"),
    Chained: ("basis", "first"),
    TaskMeans: ("kernel", "rows", "dual", "n_tasks"),
    Inducing: ("kernel", "centers", "unit", "rates"),
    kernels.Matern: ("width", "nu", "categorical"),
    kernels.SquaredExponential: ("width",),
    kernels.RationalQuadratic: ("width", "shape"),
    kernels.Coregion: ("n_tasks", "rank", "loadings", "variances"),
    OnColumns: ("kernel", "columns", "schema"),
    kernels.Periodic: ("period", "width"),
    kernels.Tanimoto: (),
    kernels.Gaps: ("variances",),
    kernels.Features: ("basis",),
    kernels.Composed: ("kernel", "basis"),
    kernels.Scaled: ("kernel", "variance"),
    kernels.Sum: ("kernels",),
    kernels.Product: ("kernels",),
    Schema: ("names", "levels", "codes", "optional"),
    Exponentiated: ("basis", "logs"),
    Shares: ("basis", "knots", "logs"),
    # Only loading a file of version 2 makes these two bases.
    version_2.Coordinates: ("basis", "numeric", "shift", "scale", "owners", "codes", "shares"),
    version_2.Smooth: ("low", "span", "bend", "width", "centers", "root", "frequencies"),
}  # fmt: skip
# Two types of node are not in that table, since they hold labelled rows in place of a Cholesky factor: "Process", and
# "ThinPosterior" for a Posterior that has few labels. Below are a file's names for the fields of a process's
# `Observations`, in order. "residuals" are the labels less the prior's mean, and "strengths" is `sqrt_precision`, which
# is proportional to 1 / (each row's noise standard deviation).
OBSERVATION_FIELDS = ("x", "residuals", "strengths")


def _type_name(cls: type) -> str:
    """Return what files call a class. A public kernel has a prefix, since a basis may have the same name."""
    if cls.__name__ in kernels.__all__ and issubclass(cls, kernels.Kernel):
        return f"kernels.{cls.__name__}"
    return cls.__name__


NAME_OF_CLASS = {cls: _type_name(cls) for cls in FIELDS}
CLASS_OF_NAME = {name: cls for cls, name in NAME_OF_CLASS.items()}
