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
from .predictor import Prediction, Predictor
from .process.process import Process
from .weights.posterior import Posterior


class BeliefView(Protocol):
    """A Model, a Posterior or a Process, as a pytree that a compiled program can take.

    `predictor` and `log_evidence` run inside a program. `conditioned` and `leave_one_out` start programs themselves.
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
        """Return into how many parts to split labelled rows, so that no kernel matrix exceeds `most_rows` rows.

        A basis makes no kernel matrix, so it always gives 1.
        """

    def predictor(self, x: Array) -> Predictor:
        """Return a predictor for inputs with the columns and the type of x."""

    def log_evidence(self, data: LabelledRows, axes: Axes) -> tuple[Array, Status]:
        """Return the log marginal likelihood of these labels given the belief, summed over the outputs.

        `axes` names the axes of the device mesh along which the rows are split. It is empty on one device.
        """

    def conditioned(self, data: LabelledRows) -> tuple[Posterior | Process, Status]:
        """Return the belief after it has seen these labelled rows."""

    def leave_one_out(self, data: LabelledRows) -> tuple[Prediction, Status]:
        """Predict each of these labelled rows from the belief and all the other rows."""
