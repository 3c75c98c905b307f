"""What a process of several tasks predicts, as features for the model of another task."""

import jax.numpy as jnp
from jax import Array

from .._components.component import Component, Composite
from .._linalg.algebra import dot
from .._runtime.pytree import pytree, static
from ..basis import Basis
from ._core import Kernel, PreparedKernel


@pytree
class TaskMeans(Composite, Basis):
    """For each task, kernel((x, task), rows) · dual. Before those comes their average.

    The kernel's last input is the task's number.
    """

    kernel: Kernel
    rows: Array
    dual: Array
    n_tasks: int = static()

    @property
    def _readers(self) -> tuple[Component, ...]:
        return ()

    @property
    def takes_any_shape(self) -> bool:
        return False

    def features(self, x: Array) -> Array:
        kernel = PreparedKernel.of(self.kernel, x.dtype)
        tasks = jnp.tile(jnp.arange(self.n_tasks, dtype=x.dtype), len(x))
        asked = kernel.embed(jnp.column_stack([jnp.repeat(x, self.n_tasks, axis=0), tasks]))
        means = dot(kernel.between(asked, kernel.embed(self.rows)), self.dual.astype(x.dtype))
        means = means.reshape(len(x), self.n_tasks)
        return jnp.column_stack([means.mean(1), means])
