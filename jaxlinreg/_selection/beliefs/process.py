"""A Gaussian process, as the greedy methods start from it and observe picks in it.

The posterior kernel has a *slot* for each observed row: first the labelled rows, then the pending ones, and then the
picks. A pending row is one whose label has not come yet. Pending rows and picks are observed with their predicted
labels, so they change the covariance and leave the mean alone.

*Embedded* rows are inputs in the form that the kernel computes with. A *sound* row is a valid input for the kernel. A
slot's `sqrt_precision` is √(kernel.inverse_alpha / its noise variance), and is 0 for an unused slot.
"""

from typing import ClassVar, Self

import jax.numpy as jnp
from jax import Array

from ..._arrays.chunks import first_flagged
from ..._inference.process.kernel_predictor import KernelPredictor
from ..._inference.process.posterior_kernel import PosteriorKernel
from ..._linalg.leading import count_used
from ..._linalg.tiles import TILE
from ..._runtime.pytree import pytree, replace
from ..._runtime.status import Fault, Status
from ...kernels._core import Embedded
from ..job import Pending
from ..pools.pool import Chunk


@pytree
class ProcessMoments:
    """The means and variances of rows under a Gaussian process. It is a `Moments` of `methods/marginals.py`.

    Attributes:
        predictor: the process given its labels, which gives the means and the noise.
        kernel: its covariance given the pending rows and the picks too.
    """

    predictor: KernelPredictor
    kernel: PosteriorKernel

    # A user's kernel may give a negative variance.
    can_be_indefinite: ClassVar[bool] = True

    @classmethod
    def given_pending(
        cls, predictor: KernelPredictor, pending: Pending | None, example_rows: Array, room: int = 0, n_rows: int = 0
    ) -> tuple["ProcessMoments", Status]:
        """Observe the pending rows, and leave `room` unused slots for picks.

        `example_rows` are any inputs like the pool's, which fill the unused slots of a process with no labels.
        `n_rows` says how many variances will be asked for, since for very many it is quicker to invert the Cholesky
        factor.
        """
        kernel, status = predictor.for_rows(n_rows).kernel, predictor.status
        n_pending = 0 if pending is None else len(pending.x)
        if n_pending + room == 0:
            return cls(predictor, kernel), status
        n_slots = len(kernel) + n_pending + room
        if kernel.is_tiled:
            # A tiled kernel works on `TILE` slots at a time, so round up to a multiple of that.
            n_slots += -n_slots % TILE
        kernel = kernel.resized(n_slots, predictor.embed_sound_rows(example_rows))
        # `has_room` tells the kernel that many slots may be unused, so that its solves skip them.
        moments = cls(predictor, replace(kernel, has_room=kernel.has_room or room > 0))
        if pending is None:
            return moments, status
        rows, nan_if_unsound = predictor.embed(pending.x)
        is_bad = ~jnp.isfinite(nan_if_unsound + kernel.prior.variances(rows))
        status = status.flag_row(first_flagged(is_bad), Fault.INPUT_ROW)
        sqrt_precision = jnp.where(pending.is_real, kernel.sqrt_precision_for(predictor.noise), 0)
        moments, later_status = moments.extended(rows, sqrt_precision)
        return moments, status.then(later_status)

    def extended(self, rows: Embedded, sqrt_precision: Array) -> tuple[Self, Status]:
        """Observe these embedded rows, in the first unused slots. A row whose `sqrt_precision` is 0 is ignored."""
        n_used_slots = count_used(self.kernel.sqrt_precision)
        kernel, status = self.kernel.extended(rows, sqrt_precision, n_used_slots)
        return replace(self, kernel=kernel), status

    def at(self, chunk: Chunk) -> tuple[Array, Array]:
        """Return the rows' means less the constant prior mean, and their latent variances, which are NaN if unsound."""
        rows, nan_if_unsound = self.predictor.embed(chunk.x)
        return self.predictor.means_less_constant(chunk.x, rows), self.kernel.variances(rows) + nan_if_unsound

    def observing(self, chunk: Chunk, noise: Array) -> Self:
        """Return the moments once the chunk's one row is observed with this noise variance."""
        sqrt_precision = self.kernel.sqrt_precision_for(noise)[None]
        rows, _ = self.predictor.embed(chunk.x)
        moments, _ = self.extended(rows, sqrt_precision)
        return moments

    def check_symmetry(self, x: Array, is_used: Array) -> Status:
        """Return a fault if a user's kernel is not symmetric among the rows of x that are used."""
        return self.kernel.check_symmetry(self.predictor.embed_sound_rows(x), is_used)
