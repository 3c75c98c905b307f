"""The kernel between tasks, by which several related functions share what they learn."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from .._arrays.inputs import as_count, as_parameter
from .._linalg.algebra import dot
from .._runtime.devices import distinct_values
from .._runtime.pytree import assign, pytree, static
from .._runtime.types import ArrayLike
from ._core import InnerProductKernel

MAX_TASKS = 256
# With equal loadings in two columns, the gradient could never tell them apart. Each later column starts at this size.
_LATER_LOADING = 0.1


@pytree
class Coregion(InnerProductKernel):
    """The covariance between tasks, for one column of their codes 0, 1, …: k(i, j) = B[i, j], with B = WWᵀ + diag(κ).

    Times a kernel of the other columns, it is the intrinsic coregionalisation model (Bonilla, Chai and Williams, 2008).
    Each task has its own variance, and two tasks may be correlated with either sign. `tune` trains W and κ. By default
    they start where each variance is about 1, and each correlation about ½.

    Args:
        n_tasks: the number of tasks, at most 256. In a column of text, codes go to the tasks in alphabetical order.
        rank: the number of functions that the tasks share.
        loadings: W, (n_tasks, rank).
        variances: κ, the variance that each task shares with no other, (n_tasks,).

    >>> kernel = jlr.kernels.Coregion(2, loadings=[[1.0], [-2.0]], variances=[1.0, 4.0])
    >>> kernel([0, 1]).tolist()
    [[2.0, -2.0], [-2.0, 8.0]]
    """

    n_tasks: int = static()
    rank: int = static()
    loadings: Array
    variances: Array

    # `tune` trains both arrays by default, and the variances in log space.
    positive = ("variances",)
    tuned = ("loadings", "variances")
    # This has the library call `_check_values` on inputs that are not traced.
    _takes_only_some_values = True

    def __init__(
        self, n_tasks: int, rank: int = 1, *, loadings: ArrayLike | None = None, variances: ArrayLike | None = None
    ) -> None:
        n_tasks, rank = as_count(n_tasks, "n_tasks", minimum=1), as_count(rank, "rank", minimum=1)
        if not rank <= n_tasks <= MAX_TASKS:
            raise ValueError(f"Expected rank <= n_tasks <= {MAX_TASKS}; got rank {rank} and n_tasks {n_tasks}.")
        if loadings is None:
            # These cosines are orthogonal over the tasks, and the first is constant.
            cosines = np.cos(np.pi * np.outer(np.arange(n_tasks) + 0.5, np.arange(rank)) / n_tasks)
            loadings = cosines * np.where(np.arange(rank) == 0, 0.5**0.5, _LATER_LOADING)
        loadings = as_parameter(loadings, "loadings", ndim=(2,))
        variances = np.full(n_tasks, 0.5) if variances is None else variances
        variances = as_parameter(variances, "variances", ndim=(1,), must_be="positive")
        if loadings.shape != (n_tasks, rank) or variances.shape != (n_tasks,):
            raise ValueError(
                f"Expected loadings of shape {(n_tasks, rank)} and variances of shape {(n_tasks,)}; got "
                f"{loadings.shape} and {variances.shape}."
            )
        assign(self, n_tasks=n_tasks, rank=rank, loadings=loadings, variances=variances)

    def _check_values(self, x: Array, name: str) -> None:
        """Raise if x holds a code that is not a task's. `name` is what the message calls x."""
        self._check_one_column(x)
        if len(x) == 0:
            return
        codes = distinct_values(x, column=0)
        # A code that is not finite is reported with its row, as for any kernel.
        wrong = np.setdiff1d(codes[np.isfinite(codes)], np.arange(self.n_tasks))
        if len(wrong):
            raise ValueError(
                f"A row of {name} has the task code {wrong[0]:g}, and this Coregion takes the codes "
                f"{list(range(self.n_tasks))}. In a column of text, −1 stands for a level that is new to the model."
            )

    def _check_levels(self, levels: list[tuple[str, ...] | None]) -> None:
        """Raise if the column's levels are text, and are not one for each task.

        The kernel from `.on(column)` calls this with each column's levels, or None for a column of numbers.
        """
        # A text level's code is its place among the levels, so it would change if some were missing.
        names = levels[0]  # This kernel takes one column.
        if names and len(names) != self.n_tasks and not all(name.isdecimal() for name in names):
            raise ValueError(
                f"This Coregion has {self.n_tasks} tasks, and its column has {list(names)}. The first table that the "
                f"model is given must name every task. Otherwise give them the codes {list(range(self.n_tasks))}."
            )

    def _check_one_column(self, x: Array) -> None:
        if x.shape[1] != 1:
            raise ValueError(
                f"Coregion takes one column of task codes; got {x.shape[1]} columns. Choose it with .on(column)."
            )

    def _embed(self, x: Array, dtype: np.dtype) -> Array:
        """Return each task's row of [W, diag(√κ)], whose inner products are B. It is NaN for a wrong code."""
        self._check_one_column(x)
        root = jnp.concatenate([self.loadings, jnp.diag(jnp.sqrt(self.variances))], axis=1).astype(dtype)
        is_task = x == np.arange(self.n_tasks, dtype=dtype)
        return dot(jnp.where(is_task.any(1, keepdims=True), is_task, jnp.nan).astype(dtype), root)
