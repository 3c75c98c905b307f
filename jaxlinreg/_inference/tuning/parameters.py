"""The parameters that `tune` trains, each named by its path in the model, such as "basis.bases.0.width".

A basis or a kernel *declares* which of its parameters are "positive", which are "tuned" by default, and which are
"widths" (length scales). A *warp* is a monotone map of the labels, and its parameters' paths begin with "warp".
"""

import re
from collections.abc import Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from ...basis import Basis
from ..model import Model


class Tunable(NamedTuple):
    """A model, and any warp of its labels, whose parameters are read and changed by their paths."""

    model: Model
    warp: Basis | None = None

    def by_path(self) -> dict[str, Array]:
        """Return every leaf by its path, in the order in which JAX flattens them."""
        leaves = jax.tree.leaves_with_path(self)
        return {
            jax.tree_util.keystr(path, simple=True, separator=".").removeprefix("model."): leaf for path, leaf in leaves
        }

    def with_values(self, changes: dict[str, Array]) -> "Tunable":
        """Return a copy with these values at these paths."""
        return jax.tree.unflatten(jax.tree.structure(self), list((self.by_path() | changes).values()))

    def declared_paths(self, kind: str) -> set[str]:
        """Return the paths of the parameters that are declared as this kind: "positive", "tuned" or "widths"."""
        parts = {self.model._component_name: self.model._component, "warp": self.warp}
        names = [
            f"{field}.{name}" for field, part in parts.items() if part is not None for name in part.declared_paths(kind)
        ]
        return self._paths_under(names, f"count as {kind}")

    def paths_to_train(self, trainable: Iterable[str] | None) -> tuple[str, ...]:
        """Return the paths that the user's `trainable` selects. None selects "alpha", "beta" and all "tuned" paths."""
        if trainable is None:
            chosen = {"alpha", "beta"} | self.declared_paths("tuned")
        else:
            chosen = self._paths_under([trainable] if isinstance(trainable, str) else trainable, "train")
        paths = self._parameter_paths()
        if not chosen:
            raise ValueError(f"Expected at least one path in trainable; this model has: {', '.join(paths)}.")
        return tuple(path for path in paths if path in chosen)

    def _parameter_paths(self) -> list[str]:
        """Return the paths that can be trained: those of the floating-point leaves, except `prior` and `prior_mean`."""
        return [
            path
            for path, leaf in self.by_path().items()
            if jnp.issubdtype(jax.typeof(leaf).dtype, jnp.floating) and not path.startswith("prior")
        ]

    def _paths_under(self, names: Iterable[str], purpose: str) -> set[str]:
        """Return the parameters' paths at or under these names. Raise if a name matches no path.

        `purpose` is a verb for the error message, such as "train".
        """
        paths = self._parameter_paths()
        chosen = set()
        for name in names:
            prefix = re.sub(r"\[(\d+)\]", r".\1", name) + "."  # So "bases[0]" means "bases.0".
            matches = {path for path in paths if (path + ".").startswith(prefix)}
            if not matches:
                raise ValueError(
                    f"This model has no parameter {name!r} to {purpose}. It has: {', '.join(paths)}. Only floats and "
                    "arrays are parameters, so write a whole number as 2.0, not 2."
                )
            chosen |= matches
        return chosen
