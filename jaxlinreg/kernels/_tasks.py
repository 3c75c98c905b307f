"""A basis for transfer learning, whose features are the predictions for some earlier tasks.

An *earlier task* is a related problem with the same inputs, whose labels are known, such as the same reaction with
another substrate. One Gaussian process is fitted to all the earlier tasks, with the task as a categorical input. Its
posterior means are then features in the model of a new task. See "Earlier tasks" in docs/methods.md.
"""

import jax.numpy as jnp
from jax import Array

from .._components.component import Component, Composite
from .._linalg.algebra import dot
from .._runtime.pytree import pytree, static
from ..basis import Basis
from ._core import Kernel, PreparedKernel


@pytree
class TaskMeans(Composite, Basis):
    """The posterior means of a multi-task Gaussian process, as 1 + n_tasks features: their average, and then each mean.

    The mean for a task t at x is kernel((x, t), rows) · dual.

    Attributes:
        kernel: the process's kernel. Its last input is the task's number, from 0.
        rows: the process's r labelled rows of d inputs, each followed by its task's number, (r, d + 1).
        dual: the dual weights (K + noise)⁻¹ y, (r,). They are zero for padding, the rows that only keep r fixed.
        n_tasks: the number of tasks.
    """

    kernel: Kernel
    rows: Array
    dual: Array
    n_tasks: int = static()

    @property
    def _input_parts(self) -> tuple[Component, ...]:
        """Return (), so that this basis does not take its number of inputs, its schema or its casts from the kernel.

        A `Composite` copies those from the parts that get its inputs unchanged. The kernel is not such a part, since
        the task's number is appended to each row that it gets.
        """
        return ()

    @property
    def takes_any_shape(self) -> bool:
        """Return False, since a row must be a vector for the task's number to be appended."""
        return False

    def features(self, x: Array) -> Array:
        """Return the average of the tasks' means at each row, and then each task's mean, (n, 1 + n_tasks)."""
        kernel = PreparedKernel.of(self.kernel, x.dtype)
        tasks = jnp.tile(jnp.arange(self.n_tasks, dtype=x.dtype), len(x))
        every_row_with_every_task = kernel.embed(jnp.column_stack([jnp.repeat(x, self.n_tasks, axis=0), tasks]))
        means = dot(kernel.between(every_row_with_every_task, kernel.embed(self.rows)), self.dual.astype(x.dtype))
        means = means.reshape(len(x), self.n_tasks)
        return jnp.column_stack([means.mean(1), means])
