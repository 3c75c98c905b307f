"""The most probable signal and noise for fixed features, from their spectrum."""

import dataclasses
from collections.abc import Iterable

import numpy as np

from .._regression.starting import Spectrum
from .._runtime.progress import tick
from .options import NOISE, SIGNAL

_NARROWINGS = 6


@dataclasses.dataclass(frozen=True)
class Line:
    """The variance of each weight and of the noise. `merit` is their log evidence plus log prior, as for a Process."""

    signal: float
    noise: float
    merit: float


def _spectrum(chunks: Iterable[tuple[np.ndarray, np.ndarray]], n: int) -> Spectrum:
    """From the smaller of the two Gram matrices, in float64."""
    held = []
    gram = np.zeros(())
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
        return Spectrum(values.clip(0), np.square(rows[:, -1] @ vectors), 0.0, n)
    values, vectors = np.linalg.eigh(gram[:-1, :-1])
    is_real = values > 1e-12 * values[-1]
    parts = np.where(is_real, np.square(gram[-1, :-1] @ vectors) / np.where(is_real, values, 1), 0)
    return Spectrum(values.clip(0), parts, max(gram[-1, -1] - parts.sum(), 0), n)


def most_probable_line(chunks: Iterable[tuple[np.ndarray, np.ndarray]], n: int, eps: float) -> Line:
    """For n rows in chunks of (features of about unit length, labels of unit spread), to be fitted at precision eps.

    A grid over the two logarithms, in their priors' deviations, is narrowed about its best point.
    """
    spectrum = _spectrum(chunks, n)
    values = spectrum.values
    # The least noise for which the posterior still has some digits.
    least = max(values[-1] * (1000 * eps) ** 2 - (values[0] if len(values) < n else 0), 0)
    signals = np.arange(-4.0, 5)
    noises = np.arange(-15.0, 2.5, 0.5)
    for _ in range(_NARROWINGS):
        first, second = (grid.ravel() for grid in np.meshgrid(signals, noises))
        signal = np.exp(SIGNAL[0] + SIGNAL[1] * first)
        noise = np.exp(NOISE[0] + NOISE[1] * second) + signal * least + max((8 * eps) ** 2, 1e-14)
        merits = spectrum.log_evidence(signal / noise, 1 / noise) - (first**2 + second**2) / 2
        best = merits.argmax()
        signals = first[best] + np.linspace(-1, 1, 7) * (signals[1] - signals[0])
        noises = second[best] + np.linspace(-1, 1, 7) * (noises[1] - noises[0])
    return Line(signal[best], noise[best], merits[best])
