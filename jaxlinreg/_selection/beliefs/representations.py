"""The two ways in which a job's beliefs are held: as Gaussians over weights, or as Gaussian processes with a kernel.

A *job* is a checked request for scores or picks, and its *views* are its beliefs, one for each output. `request.as_job`
chooses the representation, and stores it in the job. Both follow the `Representation` protocol of `job.py`.

An *output* is one predicted quantity. `work` is a rough count of operations, which sets how hard the compiler
optimises. A *small* pool is picked from in one compiled function. The *capacity* is the number of picks, rounded up.
"""

from typing import cast

import numpy as np
from jax import Array

from ..._arrays.inputs import padded_size
from ..._arrays.padding import padded
from ..._inference.weights.weight_space import WeightSpace
from ..._linalg.root import MANY_FEATURES
from ..._runtime.devices import PASS_WEIGHT
from ..._runtime.processor import Processor, processor_of
from ..._runtime.pytree import replace
from ..._runtime.status import Status
from ...basis import Concat, Identity
from ...basis._core import count_features, prepare_basis
from ...kernels._core import PreparedKernel
from ..job import Representation, SelectionJob, WeightsGivenLabels
from ..plan import DENSE_ROWS, FEW_PICKS
from ..pools.feature_spaces import FeatureSpace, KernelSpace

# These two sizes are empirical.
# A pool over weights is small if its rows times its features are no more than this.
_SMALL_ENTRIES = 5 * 2**20
# For that purpose a row counts as this many features at least.
_LEAST_COUNTED_FEATURES = 1024


class _WeightRepresentation:
    """Beliefs whose views are `WeightSpace`s. The features of several outputs are concatenated."""

    def prepare(
        self, job: SelectionJob, x: Array, dtype: np.dtype
    ) -> tuple[tuple[WeightsGivenLabels, ...], FeatureSpace, Status]:
        """Return each output's Gaussian over its weights, all the outputs' features, and the first output's status."""
        outputs = []
        for view in cast(tuple[WeightSpace, ...], job.views):
            distribution = view.weights(x, dtype)
            space = FeatureSpace(prepare_basis(view.basis, dtype), len(distribution.mean), dtype)
            outputs.append(WeightsGivenLabels(distribution, space))
        if len(outputs) > 1:
            joint_basis = prepare_basis(Concat(*(output.space.basis for output in outputs)), dtype)
            space = FeatureSpace(joint_basis, sum(output.space.m for output in outputs), dtype)
        else:
            space = outputs[0].space
        return tuple(outputs), space, outputs[0].distribution.status

    def work(self, job: SelectionJob, x: Array) -> float:
        """Estimate the operations in picking from the pool x, by the first output's view."""
        return job.view.work(x, picks=job.n_wanted)

    def is_small(self, job: SelectionJob, x: Array) -> bool:
        """Say whether the pool's features, for all the outputs, have few enough entries."""
        m = sum(count_features(view.model.basis, x, view.dtype(x)) for view in job.views)
        return len(x) * max(m, _LEAST_COUNTED_FEATURES) <= _SMALL_ENTRIES

    def capacity_for(self, n_picks: int, n_rows: int) -> int:
        """Round the number of picks up as rows are padded, whatever the size of the pool."""
        return padded_size(n_picks)

    def with_room_for_labels(self, job: SelectionJob) -> SelectionJob:
        """Pad each low-rank posterior, so that a few more labels do not change its shapes."""
        views = cast(tuple[WeightSpace, ...], job.views)
        return replace(job, views=tuple(map(_with_padded_rows, views)))


def _with_padded_rows(view: WeightSpace) -> WeightSpace:
    """Pad a posterior that is stored as its labelled rows' features, and not as a Cholesky factor, with zero rows.

    Zero rows do not change the posterior. This low-rank form has at least `MANY_FEATURES` features, and the rows are
    padded to half that number. A view with as many rows already, or in another form, is returned as it is.
    """
    if view.rows is None:
        return view
    alpha, rows = view.rows  # The precision is diag(alpha) + rowsᵀrows.
    if len(rows) >= MANY_FEATURES // 2:
        return view
    return replace(view, rows=(alpha, padded(rows, filler=0, at_least=MANY_FEATURES // 2)))


class _KernelRepresentation:
    """Beliefs whose views are `FunctionSpace`s.

    A pool is *dense* if it has at most `DENSE_ROWS` rows, so that its whole covariance matrix can be held.
    """

    def prepare(
        self, job: SelectionJob, x: Array, dtype: np.dtype
    ) -> tuple[tuple[WeightsGivenLabels, ...], FeatureSpace, Status]:
        """Return no Gaussians over weights, a space in which a row's inputs stand for its features, and any fault."""
        predictor = job.view.predictor(x)
        kernel = PreparedKernel.of(job.view.model.kernel, dtype)
        status = Status.clean(dtype).flag(~predictor.status.ok, predictor.status.fault)
        # A kernel has no count of features, so here m only sets the chunks' length.
        space = KernelSpace(Identity(), m=predictor.row_size, dtype=dtype, kernel=kernel, row_shape=x.shape[1:])
        return (), space, status

    def work(self, job: SelectionJob, x: Array) -> float:
        """Estimate the operations in picking from the pool x, by the first output's view."""
        work = job.view.work(x, picks=job.n_wanted)
        # Scaling the work up makes the compiler optimise harder for a pool that has a dense covariance.
        return work * PASS_WEIGHT if len(x) <= DENSE_ROWS else work

    def is_small(self, job: SelectionJob, x: Array) -> bool:
        """Say whether the pool can have a dense covariance, and the picks are few or run on an accelerator."""
        if len(x) > DENSE_ROWS:
            return False
        # On a CPU, many picks are driven from the host, whose loop of picks is not compiled again as labels are added.
        return job.method.makes_few_picks(job) or processor_of((job, x)) is Processor.ACCELERATOR

    def capacity_for(self, n_picks: int, n_rows: int) -> int:
        """Round the number of picks up to `FEW_PICKS` for a dense pool if that is enough, else as rows are padded."""
        # A few picks from a small pool take a cheaper path, which a larger capacity would rule out.
        if n_picks <= FEW_PICKS and n_rows <= DENSE_ROWS:
            return FEW_PICKS
        return padded_size(n_picks)

    def with_room_for_labels(self, job: SelectionJob) -> SelectionJob:
        """Return the job as it is, since a process is padded when it is conditioned."""
        return job


OVER_WEIGHTS: Representation = _WeightRepresentation()
OVER_KERNEL: Representation = _KernelRepresentation()
