"""BeliefView, the interface through which `condition`, `predict` and the like use a belief (prior or posterior).

`WeightSpace` implements it for a basis, and `FunctionSpace` for a kernel. `beliefs.view_of` chooses between them, so
those functions need not ask which kind of belief they have. A *program* is a compiled function, which `run_program`
runs.
"""

from typing import Protocol, Self

import jax
import numpy as np
from jax import Array

from .._arrays.inputs import LabelledRows
from .._runtime.devices import Axes
from .._runtime.status import Status
from .model import Model
from .predictor import Draws, Prediction, Predictor
from .process.process import Process
from .weights.posterior import Posterior


class BeliefView(Protocol):
    """A Model, a Posterior or a Process, as a pytree that a compiled program can take.

    `predictor`, `draws` and `log_evidence` run inside a program. `conditioned` and `leave_one_out` start programs.
    """

    @property
    def model(self) -> Model:
        """Return the Model, which is the prior."""

    @property
    def belief(self) -> Model | Posterior | Process:
        """Return the belief that this is a view of."""

    @property
    def n_outputs(self) -> int:
        """Return the number of outputs, which share one covariance."""

    @property
    def has_output_axis(self) -> bool:
        """Say whether its labels had a column for each output, even if there is only one."""

    def output(self, position: int) -> Self:
        """Return the view of one of the outputs."""

    def dtype(self, *arrays: Array | jax.ShapeDtypeStruct) -> np.dtype:
        """Return the dtype to compute in. These arrays and the belief's labels set it, and hyperparameters do not."""

    def work(self, x: Array, passes: float = 1, picks: int = 0) -> float:
        """Estimate the arithmetic operations in `passes` passes over x, and in greedily choosing `picks` of its rows.

        `run_program` uses the estimate to decide how hard the compiler should optimise.
        """

    def check_label_count(self, count: int) -> None:
        """Raise if the belief cannot be conditioned on this many labelled rows."""

    def n_parts(self, n_rows: int, most_rows: int) -> int:
        """Return into how many parts to split `n_rows` labelled rows, so that no kernel matrix exceeds `most_rows`.

        The diagnostics split the rows, and predict each from the rest of its own part, since a kernel's cost grows with
        the cube of the number of rows. A basis makes no kernel matrix, so it always gives 1.
        """

    def predictor(self, x: Array) -> Predictor:
        """Return a predictor, which holds all that does not depend on the test rows, for inputs like x."""

    def draws(self, key: Array, n_draws: int, x: Array, dtype: np.dtype) -> tuple[Draws, Status]:
        """Draw functions of inputs like the rows x, whose values play no part. The view must be of one output."""

    def log_evidence(self, data: LabelledRows, axes: Axes) -> tuple[Array, Status]:
        """Return the log marginal likelihood of these labels given the belief, summed over the outputs.

        `axes` names the axes of the device mesh along which the rows are split. It is empty on one device.
        """

    def conditioned(self, data: LabelledRows, capacity: int | None = None) -> tuple[Posterior | Process, Status]:
        """Return the belief after it has seen these labelled rows. `capacity` fixes a Process's number of slots."""

    def leave_one_out(self, data: LabelledRows) -> tuple[Prediction, Status]:
        """Predict each of these labelled rows from the belief and all the other rows."""
