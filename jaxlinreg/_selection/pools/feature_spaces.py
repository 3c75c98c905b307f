"""Turn the rows of a pool into features, and measure squared distances between them.

For a basis the m features φ are explicit. A kernel's features are implicit, so `KernelSpace` finds their lengths and
distances from the kernel: ‖φ(a) − φ(b)‖² = k(a, a) + k(b, b) − 2k(a, b).

Here a *centre* is any row that distances are measured from, such as a pick. It is given by its φ.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..._components.component import nan_at_bad_rows
from ..._inference.process.kernel_predictor import replace_unsound_rows
from ..._linalg.algebra import dot, squared_norms
from ..._runtime.processor import Processor, for_processor
from ..._runtime.pytree import pytree, static
from ...basis._core import Basis, features_flagging_bad_rows
from ...basis._factored import Factored
from ...kernels._core import PreparedKernel

# With up to this many features, distances come from differences on every processor. The number is empirical.
_FEW_FEATURES = 8
# Distances that a product left inexact are computed again for this many rows at a time. It is empirical too.
_REPAIRED_AT_ONCE = 32


def allowed_fall(dtype: jnp.dtype) -> float:
    """Return eps^(−1/3): the factor by which subtraction may shrink a number before it must be computed afresh.

    Shrinking by that factor loses a third of the number's digits.
    """
    return float(jnp.finfo(dtype).eps) ** -(1 / 3)


@pytree
class FeatureSpace:
    """The features of a basis.

    Attributes:
        basis: the basis, as `prepare_basis` returns it.
        m: the number of its features.
        dtype: the working float type.
    """

    basis: Basis
    m: int = static()
    dtype: np.dtype = static()

    def features(self, x: Array) -> Array:
        """Return the features of these inputs, (n, m). A row that is not a valid input has one that is not finite."""
        return features_flagging_bad_rows(self.basis, x, self.dtype)

    @property
    def factored(self) -> Factored | None:
        """Return the basis if it is a `Factored`, and otherwise None.

        Such a basis has Nyström features: kernel values times a constant matrix. A pass can skip that product.
        """
        return self.basis if isinstance(self.basis, Factored) else None

    def largest_feature(self, x: Array) -> Array:
        """Return the largest magnitude of any feature of these inputs."""
        return jnp.abs(self.features(x)).max()

    def squared_lengths(self, phi: Array) -> Array:
        """Return each row's ‖φ‖², (n,), which is not finite for a row that is not a valid input."""
        return squared_norms(phi)

    def paired_distances(self, phi: Array, partners: Array) -> Array:
        """Return the squared distance of each row from the same row of `partners`, (n,)."""
        return squared_norms(phi - partners)

    def distances(self, phi: Array, centres: Array, origin: Array, from_origin: Array) -> Array:
        """Return the squared distances of n rows from c centres, (c, n), accurately even where they are small.

        `origin` is the features of a point among the data, (m,), and `from_origin` is each row's squared distance from
        it, (n,). They are used only on a CPU with many features, where measuring from them lessens rounding error.
        """
        if phi.shape[1] <= _FEW_FEATURES:
            return _distances_by_differences(phi, centres)

        def on_processor(processor: Processor) -> Array:
            if processor is Processor.CPU:
                return _distances_by_product(phi, centres, origin, from_origin)
            return _distances_by_differences(phi, centres)

        return for_processor(on_processor)


def _distances_by_differences(phi: Array, centres: Array) -> Array:
    """Return squared distances, (c, n), by subtracting each centre from each row."""
    return squared_norms(phi - centres[:, None])


def _distances_by_product(phi: Array, centres: Array, origin: Array, from_origin: Array) -> Array:
    """Return squared distances, (c, n), by expanding ‖(φ − origin) − (centre − origin)‖² into a matrix product.

    With δ = centre − origin, that is ‖φ − origin‖² − 2φ·δ + ‖δ‖² + 2δ·origin. It is far quicker on a CPU, but its terms
    cancel. Rows that lose too many digits are recomputed from differences.
    """
    offsets = centres - origin
    squared_offsets = squared_norms(offsets)
    distances = (dot(phi, -2 * offsets.T) + from_origin[:, None] + (squared_offsets + 2 * dot(offsets, origin))).T
    # The terms that cancel are about as large as ‖φ − origin‖² + ‖δ‖² + 2‖δ‖‖origin‖.
    term_sizes = from_origin + squared_offsets[:, None] + 2 * jnp.sqrt(squared_norms(origin) * squared_offsets)[:, None]
    is_inexact = (distances * allowed_fall(phi.dtype) < term_sizes).any(0)
    # The queue is padded with position 0, so that the last batch is full. Repairing that row again does no harm.
    queue = jnp.flatnonzero(is_inexact, size=len(phi) + _REPAIRED_AT_ONCE)

    def repair(batch_number: Array, distances: Array) -> Array:
        positions = lax.dynamic_slice_in_dim(queue, batch_number * _REPAIRED_AT_ONCE, _REPAIRED_AT_ONCE)
        return distances.at[:, positions].set(_distances_by_differences(phi[positions], centres))

    n_batches = -(-is_inexact.sum(dtype=jnp.int32) // _REPAIRED_AT_ONCE)  # This rounds up.
    return lax.fori_loop(jnp.int32(0), n_batches, repair, distances)


@pytree
class KernelSpace(FeatureSpace):
    """The implicit features of a kernel. A row's flattened inputs stand for its φ, and the basis is the identity.

    Here `m` is not the length of φ. It is how many numbers the work on one row holds, which sets the size of a chunk.

    Attributes:
        kernel: the prior's kernel k, prepared. It `embed`s inputs before it compares them. Its own `kernel` is the
            `Kernel` that it wraps.
        row_shape: the shape of one row's inputs, before they are flattened.
    """

    kernel: PreparedKernel
    row_shape: tuple[int, ...] = static()

    def features(self, x: Array) -> Array:
        """Return the flattened inputs, in the type that the kernel takes."""
        return self.kernel.kernel.cast_inputs(x, self.dtype).reshape(len(x), np.prod(self.row_shape, dtype=int))

    def inputs(self, phi: Array) -> Array:
        """Return the inputs that `features` flattened, in their original shape."""
        return phi.reshape(len(phi), *self.row_shape)

    def largest_feature(self, x: Array) -> Array:
        """Return the largest √k(x, x), which no implicit feature can exceed."""
        return jnp.sqrt(self.squared_lengths(self.features(x)).max())

    def squared_lengths(self, phi: Array) -> Array:
        """Return each row's k(x, x), (n,), or NaN for a row that is not a valid input."""
        x = self.inputs(phi)
        return self.kernel.variances(self.kernel.embed(x)) + nan_at_bad_rows(self.kernel.kernel, x, self.dtype)

    def paired_distances(self, phi: Array, partners: Array) -> Array:
        """Return the squared distance of each row from the same row of `partners`, (n,), by the kernel."""
        products = self.kernel.paired(self.kernel.embed(self.inputs(phi)), self.kernel.embed(self.inputs(partners)))
        return jnp.maximum(self.squared_lengths(phi) + self.squared_lengths(partners) - 2 * products, 0)

    def distances(self, phi: Array, centres: Array, origin: Array, from_origin: Array) -> Array:
        """Return the squared distances of n rows from c centres, (c, n), by the kernel. The origin plays no part."""
        # A kernel may mix rows, so a valid row stands in for each invalid one, whose NaN could spoil the others.
        sound_rows = replace_unsound_rows(phi, jnp.isfinite(self.squared_lengths(phi)))
        embedded_centres = self.kernel.embed(self.inputs(centres))
        products = self.kernel.between(embedded_centres, self.kernel.embed(self.inputs(sound_rows)))
        return jnp.maximum(self.squared_lengths(centres)[:, None] + self.squared_lengths(phi) - 2 * products, 0)
