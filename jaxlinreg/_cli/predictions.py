"""Predictions as columns of a table, in the user's units."""

import numpy as np

import jaxlinreg as jlr

from .writing import Result


def predicted_columns(
    posterior: "jlr.Posterior | None", x: np.ndarray, log: bool, suffix: str, offset: float = 0
) -> dict[str, Result]:
    """For a response modelled by its logarithm, the prediction is the median, and a 95% interval comes with it."""
    mean = variance = np.full(len(x), np.nan)
    if posterior is not None and len(x):
        size = max(1, 2**24 // x.shape[1])
        parts = [jlr.predict(posterior, np.asarray(x[i : i + size], float)) for i in range(0, len(x), size)]
        mean = np.concatenate([part.mean for part in parts], dtype=float) + offset
        variance = np.concatenate([part.variance for part in parts], dtype=float)
    columns = {"prediction": mean, "std": np.sqrt(variance)}
    if log:
        with np.errstate(over="ignore"):
            deviation, margin = np.exp(mean + variance / 2) * np.sqrt(np.expm1(variance)), 1.959964 * np.sqrt(variance)
            columns = {
                "prediction": np.exp(mean),
                "std": deviation,
                "low": np.exp(mean - margin),
                "high": np.exp(mean + margin),
            }
    return {name + suffix: Result(values, columns["std"]) for name, values in columns.items()}
