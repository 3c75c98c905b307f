"""The smooth model as an exact Gaussian process: its hyperparameters, and then features that stand in for it.

For labels of unit spread, the kernel is 1 + linear · Σ (x x′ / width²) + signal · Matérn(bent(x) / width) + noise.
"""

import dataclasses

import numpy as np
from scipy.linalg import cho_solve, lapack, solve_triangular
from scipy.optimize import minimize

from .._runtime.progress import tick
from .bases import Smooth, bent

# Normal priors on logarithms, as (mean, deviation). Widths are relative to the rows' root-mean-square length.
SIGNAL, LINEAR, NOISE = (0.0, 1.5), (-0.5, 1.5), (-3.0, 2.0)
_WIDTH, _SHARED_SPREAD, _OWN_SPREAD = 0.2, 0.7, 0.8
_WAVES = 32


@dataclasses.dataclass(frozen=True)
class Bends:
    """For each coordinate, its range and how far it is bent."""

    low: np.ndarray
    span: np.ndarray
    bend: np.ndarray

    @classmethod
    def against_skew(cls, sample: np.ndarray, n_numeric: int) -> "Bends":
        """Bend skewed columns, such as ages or concentrations, until their values are spread about evenly."""
        low, span, bend = (
            sample.min(0),
            np.where(np.ptp(sample, axis=0) > 0, np.ptp(sample, axis=0), 1),
            np.zeros(sample.shape[1]),
        )
        grid, rows = np.linspace(-5, 5, 21), sample[:: max(1, len(sample) // 1000)]
        for column in range(n_numeric):
            if len(np.unique(rows[:, column])) > 2:
                tried = bent(rows[:, column, None], low[column], span[column], grid, np)
                centred = (tried - tried.mean(0)) / tried.std(0)
                skew = np.abs((centred * centred * centred).mean(0))
                # Twice the skew that chance gives a sample of this size is not worth a bend.
                if skew[len(grid) // 2] > max(0.3, 2 * (6 / len(rows)) ** 0.5):
                    bend[column] = grid[(skew + 0.02 * np.abs(grid)).argmin()]
        return cls(low, span, bend)

    def straight(self) -> "Bends":
        return dataclasses.replace(self, bend=np.zeros_like(self.bend))

    def __call__(self, z: np.ndarray) -> np.ndarray:
        return bent(z, self.low, self.span, self.bend, np)


@dataclasses.dataclass(frozen=True)
class Process:
    """The most probable hyperparameters. `merit` is their log evidence plus log prior, up to a constant.

    `point` is where the search ended, for another to start from.
    """

    bends: Bends
    width: np.ndarray
    signal: float
    linear: float
    noise: float
    merit: float
    point: np.ndarray


def _matern(a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The kernel, and its derivative in the squared distance."""
    r = np.sqrt(5 * np.maximum(np.square(a).sum(1)[:, None] + np.square(b).sum(1) - 2 * a @ b.T, 0))
    decay = np.exp(-r)
    near = (1 + r) * decay
    return near + r * r / 3 * decay, -5 / 6 * near


def most_probable(
    z: np.ndarray,
    y: np.ndarray,
    bends: Bends,
    groups: np.ndarray,
    radius: float,
    floor: float,
    steps: int = 60,
    start: np.ndarray | None = None,
) -> Process:
    """Tune on coordinates z, of which those in one group share a width. The noise stays above `floor` × the signal."""
    d, curved = groups.max() + 1, bends(z)
    centre = np.array([np.log(radius) + _WIDTH] * d + [SIGNAL[0], LINEAR[0], NOISE[0]])
    covariance = np.diag(np.square([_OWN_SPREAD] * d + [SIGNAL[1], LINEAR[1], NOISE[1]]))
    covariance[:d, :d] += _SHARED_SPREAD**2
    spread = np.linalg.cholesky(covariance)

    def unpack(point: np.ndarray) -> tuple[np.ndarray, float, float, float]:
        *widths, signal, linear, noise = np.exp(centre + spread @ point)
        return np.array(widths)[groups], signal, linear, noise

    def loss(point: np.ndarray) -> tuple[float, np.ndarray]:
        tick()
        width, signal, linear, noise = unpack(point)
        u, v = curved / width, z / width
        shape, slope = _matern(u, u)
        least = floor * signal, floor * linear * np.square(v).mean(0)
        matrix = signal * shape + linear * (v @ v.T) + 1
        matrix[np.diag_indices(len(y))] += noise + floor + least[0] + least[1].sum()
        lower, failed = lapack.dpotrf(matrix, lower=True)
        if failed:
            return 1e30, point
        dual, half = cho_solve((lower, True), y), lapack.dpotri(lower, lower=True)[0]
        pull = (half + np.tril(half, -1).T - np.outer(dual, dual)) / 2  # the derivative in the matrix
        weights, trace = signal * pull * slope, pull.trace()
        by_linear = linear * (pull @ v * v).sum(0) + trace * least[1]
        by_width = -4 * ((weights.sum(1)[:, None] * u - weights @ u) * u).sum(0) - 2 * by_linear
        by_variances = [signal * (pull * shape).sum() + trace * least[0], by_linear.sum(), noise * trace]
        gradient = np.concatenate([np.bincount(groups, by_width, d), by_variances])
        return y @ dual / 2 + np.log(lower.diagonal()).sum() + point @ point / 2, spread.T @ gradient + point

    # In these coordinates the prior is a standard normal, so the search is well scaled.
    start, options = np.zeros(len(centre)) if start is None else start, {"maxiter": steps, "ftol": 1e-5}
    found = (
        minimize(loss, start, jac=True, method="L-BFGS-B", bounds=[(-8, 8)] * len(start), options=options)
        if steps
        else None
    )
    width, signal, linear, noise = unpack(start if found is None else found.x)
    noise += floor * (1 + signal + linear * np.square(z / width).mean(0).sum())
    return Process(
        bends, width, signal, linear, noise, 0 if found is None else -found.fun, start if found is None else found.x
    )


def features_for(
    process: Process, labelled: np.ndarray, others: np.ndarray, size: int, tolerance: float, rng: np.random.Generator
) -> Smooth:
    """Choose `size` centres by pivoted Cholesky: the labelled rows if they fit, then those that are explained least.

    A row is passed over once the variance left there is below `tolerance`. Unused centres get features of zero.
    """
    z = process.bends(np.concatenate([labelled, others])) / process.width
    factor, left, chosen = np.zeros((size, len(z)), float), np.ones(len(z)), []
    first = len(labelled) if len(labelled) <= 7 * size // 8 else len(z)
    for step in range(size):
        pivot = left[:first].argmax() if left[:first].max() > tolerance else left.argmax()
        if left[pivot] <= tolerance:
            break
        column = _matern(z, z[pivot, None])[0][:, 0] - factor[:step, pivot] @ factor[:step]
        factor[step] = column / np.sqrt(left[pivot])
        left -= np.square(factor[step])
        chosen.append(pivot)
    root, count = np.zeros((size, size)), len(chosen)
    root[:count, :count] = solve_triangular(factor[:count, chosen], np.eye(count))
    # What the centres leave out varies over about the distance between them.
    some = z[chosen[-64:]]
    gaps = np.sort(np.square(some[:, None] - z[chosen[:: max(1, count // 512)]]).sum(2), axis=1)
    gap = np.sqrt(np.median(gaps[:, 1])) if count > 1 else 1.0
    frequencies = rng.normal(size=(z.shape[1], _WAVES)) * (1 / np.pi / min(gap, 2))
    bends = process.bends
    return Smooth(bends.low, bends.span, bends.bend, process.width, z[np.resize(chosen, size)], root, frequencies)
