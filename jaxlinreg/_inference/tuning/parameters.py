"""What `tune` trains, by paths such as "basis.bases.0.width", and what bases and kernels say about those."""

import re
from collections.abc import Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from ...basis import Basis
from ..model import Model


class Tunable(NamedTuple):
    """A model, and any warp of its labels."""

    model: Model
    warp: Basis | None = None

    def by_path(self) -> dict[str, Array]:
        leaves = jax.tree.leaves_with_path(self)
        return {
            jax.tree_util.keystr(path, simple=True, separator=".").removeprefix("model."): leaf for path, leaf in leaves
        }

    def with_values(self, changes: dict[str, Array]) -> "Tunable":
        return jax.tree.unflatten(jax.tree.structure(self), list((self.by_path() | changes).values()))

    def declared(self, kind: str) -> set[str]:
        """The paths that are listed as "positive", "tuned" or "widths"."""
        parts = {"kernel" if self.model.has_kernel else "basis": self.model._component, "warp": self.warp}
        names = [f"{field}.{name}" for field, part in parts.items() if part is not None for name in part.declared(kind)]
        return self._under(names, f"count as {kind}")

    def to_train(self, trainable: Iterable[str] | None) -> tuple[str, ...]:
        if trainable is None:
            chosen = {"alpha", "beta"} | self.declared("tuned")
        else:
            chosen = self._under([trainable] if isinstance(trainable, str) else trainable, "train")
        if not chosen:
            raise ValueError(f"Expected at least one path in trainable; this model has: {', '.join(self._floating())}.")
        return tuple(path for path in self._floating() if path in chosen)

    def _floating(self) -> list[str]:
        return [
            path
            for path, leaf in self.by_path().items()
            if jnp.issubdtype(jax.typeof(leaf).dtype, jnp.floating) and not path.startswith("prior")
        ]

    def _under(self, names: Iterable[str], purpose: str) -> set[str]:
        paths = self._floating()
        chosen = set()
        for name in names:
            prefix = re.sub(r"\[(\d+)\]", r".\1", name) + "."
            if not (matches := {path for path in paths if (path + ".").startswith(prefix)}):
                raise ValueError(
                    f"This model has no parameter {name!r} to {purpose}. It has: {', '.join(paths)}. Only floats and "
                    "arrays are parameters, so write a whole number as 2.0, not 2."
                )
            chosen |= matches
        return chosen
