"""The parameters that `tune` trains, each named by its path in the model, such as "basis.bases.0.width".

A basis or a kernel *declares* which of its parameters are "positive", which are "tuned" by default, and which are
"widths" (length scales). A *warp* is a monotone map of the labels, and its parameters' paths begin with "warp".
"""

from collections.abc import Iterable
from typing import NamedTuple

import jax
from jax import Array

from ..._components.paths import leaves_by_path, matching_paths, parameter_paths
from ...basis import Basis
from ..model import Model


class Tunable(NamedTuple):
    """A model, and any warp of its labels, whose parameters are read and changed by their paths."""

    model: Model
    warp: Basis | None = None

    def by_path(self) -> dict[str, Array]:
        """Return every leaf by its path, in the order in which JAX flattens them."""
        return {path.removeprefix("model."): leaf for path, leaf in leaves_by_path(self).items()}

    def with_values(self, changes: dict[str, Array]) -> "Tunable":
        """Return a copy with these values at these paths."""
        return jax.tree.unflatten(jax.tree.structure(self), list((self.by_path() | changes).values()))

    def declared_paths(self, kind: str) -> set[str]:
        """Return the paths of the parameters that are declared as this kind: "positive", "tuned" or "widths"."""
        # The component is the model's basis or kernel, and its name is "basis" or "kernel".
        parts = {self.model._component_name: self.model._component, "warp": self.warp}
        names = [
            f"{field}.{name}" for field, part in parts.items() if part is not None for name in part.declared_paths(kind)
        ]
        return matching_paths(parameter_paths(self.by_path()), names, purpose=f"count as {kind}")

    def paths_to_train(self, trainable: Iterable[str] | None) -> tuple[str, ...]:
        """Return the paths that the user's `trainable` selects, less those that the model holds fixed.

        None selects "alpha", "beta" and all "tuned" paths.
        """
        paths = parameter_paths(self.by_path())
        if trainable is None:
            chosen = {"alpha", "beta"} | self.declared_paths("tuned")
        else:
            chosen = matching_paths(paths, [trainable] if isinstance(trainable, str) else trainable, purpose="train")
        if not chosen:
            raise ValueError(f"Expected at least one path in trainable; this model has: {', '.join(paths)}.")
        free = chosen - self.model._fixed_paths
        if not free:
            raise ValueError(
                f"There is nothing to tune, since the model holds these fixed: {', '.join(sorted(chosen))}."
            )
        return tuple(path for path in paths if path in free)
