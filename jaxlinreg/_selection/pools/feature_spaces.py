"""What the rows of a pool are turned into, and how far apart those are."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..._components.component import nan_at_bad_rows
from ..._inference.process.function_space import with_stand_ins
from ..._linalg.algebra import dot, squared_norms
from ..._runtime.pytree import pytree, static
from ..._runtime.target import Target, for_target
from ...basis._core import Basis, features
from ...basis._factored import Factored
from ...kernels._core import PreparedKernel

_FEW_FEATURES = 8
_REPAIRED_AT_ONCE = 32


def allowed_fall(dtype: jnp.dtype) -> float:
    """How far scores may fall by subtraction, which loses digits, before they are computed again from the factor."""
    return float(jnp.finfo(dtype).eps) ** -(1 / 3)


@pytree
class FeatureSpace:
    """The m features that rows are turned into, by a basis that is prepared."""

    basis: Basis
    m: int = static()
    dtype: np.dtype = static()

    def features(self, x: Array) -> Array:
        return features(self.basis, x, self.dtype)

    @property
    def factored(self) -> Factored | None:
        return self.basis if isinstance(self.basis, Factored) else None

    def largest_feature(self, x: Array) -> Array:
        return jnp.abs(self.features(x)).max()

    def norms(self, phi: Array) -> Array:
        """Each row's squared length, which is not finite if the row is unsound."""
        return squared_norms(phi)

    def paired_distances(self, phi: Array, others: Array) -> Array:
        return squared_norms(phi - others)

    def distances(self, phi: Array, centres: Array, origin: Array, reach: Array) -> Array:
        """Squared distances, (c, n), with several digits however near a row is to a centre.

        `reach` is each row's squared distance from `origin`, a point among the data.
        """

        def by_differences(rows: Array) -> Array:
            return squared_norms(rows - centres[:, None])

        def by_product() -> Array:
            """Far quicker on a CPU, but it cancels. The rows that lose too many digits are done again."""
            others = centres - origin
            radii = squared_norms(others)
            distances = (dot(phi, -2 * others.T) + reach[:, None] + (radii + 2 * dot(others, origin))).T
            sizes = reach + radii[:, None] + 2 * jnp.sqrt(squared_norms(origin) * radii)[:, None]
            doubtful = (distances * allowed_fall(phi.dtype) < sizes).any(0)
            queue = jnp.flatnonzero(doubtful, size=len(phi) + _REPAIRED_AT_ONCE)

            def repair(batch: Array, distances: Array) -> Array:
                some = lax.dynamic_slice_in_dim(queue, batch * _REPAIRED_AT_ONCE, _REPAIRED_AT_ONCE)
                return distances.at[:, some].set(by_differences(phi[some]))

            return lax.fori_loop(
                jnp.int32(0), -(-doubtful.sum(dtype=jnp.int32) // _REPAIRED_AT_ONCE), repair, distances
            )

        if phi.shape[1] <= _FEW_FEATURES:
            return by_differences(phi)
        return for_target(lambda target: by_product() if target is Target.CPU else by_differences(phi))


@pytree
class KernelSpace(FeatureSpace):
    """A kernel's features cannot be listed, so its basis is the identity, and flat inputs stand for them.

    Work on a row holds m numbers.
    """

    kernel: PreparedKernel
    row_shape: tuple[int, ...] = static()

    def features(self, x: Array) -> Array:
        return self.kernel.kernel.cast_inputs(x, self.dtype).reshape(len(x), np.prod(self.row_shape, dtype=int))

    def largest_feature(self, x: Array) -> Array:
        return jnp.sqrt(self.norms(self.features(x)).max())

    def inputs(self, phi: Array) -> Array:
        return phi.reshape(len(phi), *self.row_shape)

    def norms(self, phi: Array) -> Array:
        x = self.inputs(phi)
        return self.kernel.variances(self.kernel.embed(x)) + nan_at_bad_rows(self.kernel.kernel, x, self.dtype)

    def paired_distances(self, phi: Array, others: Array) -> Array:
        def product(*pair: object) -> Array:
            return self.kernel.between(*jax.tree.map(lambda leaf: leaf[None], pair))[0, 0]

        products = jax.vmap(product)(*(self.kernel.embed(self.inputs(rows)) for rows in (phi, others)))
        return jnp.maximum(self.norms(phi) + self.norms(others) - 2 * products, 0)

    def distances(self, phi: Array, centres: Array, origin: Array, reach: Array) -> Array:
        products = self.kernel.between(
            *(
                self.kernel.embed(self.inputs(rows))
                for rows in (centres, with_stand_ins(phi, jnp.isfinite(self.norms(phi))))
            )
        )
        return jnp.maximum(self.norms(centres)[:, None] + self.norms(phi) - 2 * products, 0)
