"""The signal and the noise of a linear model, from the spectrum of its features."""

import dataclasses
from collections.abc import Iterable

import numpy as np
from scipy.optimize import minimize

from .._runtime.progress import tick
from .process import NOISE, SIGNAL


@dataclasses.dataclass(frozen=True)
class Line:
    """The variance of each weight and of the noise, and their log evidence plus log prior, up to a constant."""

    signal: float
    noise: float
    merit: float


def _spectrum(chunks: Iterable[tuple[np.ndarray, np.ndarray]], n: int) -> tuple[np.ndarray, np.ndarray, float]:
    """The eigenvalues of ΦΦᵀ that can be above zero, the labels' squared parts along them, and the rest's."""
    held, gram = [], np.zeros(())
    for phi, y in chunks:
        tick()
        rows = np.column_stack([phi, y]).astype(float, copy=False)
        if n <= phi.shape[1]:
            held.append(rows)
        else:
            gram = gram + rows.T @ rows
    if held:
        rows = np.concatenate(held)
        values, vectors = np.linalg.eigh(rows[:, :-1] @ rows[:, :-1].T)
        return values.clip(0), np.square(rows[:, -1] @ vectors), 0.0
    values, vectors = np.linalg.eigh(gram[:-1, :-1])
    real = values > 1e-12 * values[-1]
    parts = np.where(real, np.square(gram[-1, :-1] @ vectors) / np.where(real, values, 1), 0)
    return values.clip(0), parts, max(gram[-1, -1] - parts.sum(), 0)


def most_probable_line(chunks: Iterable[tuple[np.ndarray, np.ndarray]], n: int, eps: float) -> Line:
    """For n rows in chunks of (features of about unit length, labels of unit spread), to be fitted at precision eps."""
    values, parts, rest = _spectrum(chunks, n)
    # The least noise for which the posterior still has some digits.
    least = max(values[-1] * (1000 * eps) ** 2 - (values[0] if len(values) < n else 0), 0)
    centre, spread = np.array([SIGNAL, NOISE]).T

    def variances(point: np.ndarray) -> tuple[float, float]:
        signal, noise = np.exp(centre + spread * point)
        return signal, noise + signal * least + max((8 * eps) ** 2, 1e-14)

    def loss(point: np.ndarray) -> float:
        signal, noise = variances(point)
        sizes = signal * values + noise
        misfit = (parts / sizes).sum() + rest / noise
        return (misfit + np.log(sizes).sum() + (n - len(values)) * np.log(noise) + point @ point) / 2

    start = min((np.array([a, b]) for a in range(-4, 5) for b in np.arange(-15, 2.5, 0.5)), key=loss)
    found = minimize(loss, start, method="L-BFGS-B", bounds=[(-8, 8), (-16, 4)])
    return Line(*variances(found.x), -found.fun)
