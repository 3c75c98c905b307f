"""Small programs in float64, whatever the caller's precision, on rows that are padded to a few counts."""

import contextlib
from collections.abc import Iterator

import jax
import numpy as np
from jax import Array

from .._runtime.devices import Axes, run
from .._runtime.inputs import round_count
from ..basis import Basis
from ..basis._core import applied, prepared


@contextlib.contextmanager
def in_float64() -> Iterator[None]:
    """A TPU has no float64, so there the host does the work."""
    device = jax.default_device(jax.devices("cpu")[0]) if jax.default_backend() == "tpu" else contextlib.nullcontext()
    with jax.enable_x64(True), device:
        yield


def padded_rows(rows: np.ndarray) -> np.ndarray:
    """With copies of the first after them."""
    return np.concatenate([rows, np.repeat(rows[:1], round_count(len(rows)) - len(rows), 0)])


def features_of(basis: Basis, x: np.ndarray, work: float = 0) -> np.ndarray:
    return np.asarray(run(_features, (basis, padded_rows(x)), (), work=work))[: len(x)]


def _features(basis: Basis, x: Array, *, axes: Axes) -> Array:
    return applied(prepared(basis, x.dtype), x, x.dtype)
