"""A model's parameters by path, such as "basis.bases.0.width", and what their bases say about them."""

import re
from collections.abc import Iterable

import jax
import jax.numpy as jnp
from jax import Array

from .beliefs import Model


def by_path(model: Model) -> dict[str, Array]:
    leaves = jax.tree.leaves_with_path(model)
    return {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in leaves}


def with_values(model: Model, changes: dict[str, Array]) -> Model:
    return jax.tree.unflatten(jax.tree.structure(model), list({**by_path(model), **changes}.values()))


def _floating(model: Model) -> list[str]:
    return [
        path
        for path, leaf in by_path(model).items()
        if jnp.issubdtype(jax.typeof(leaf).dtype, jnp.floating) and not path.startswith("prior")
    ]


def _under(model: Model, name: str, purpose: str) -> set[str]:
    prefix, paths = re.sub(r"\[(\d+)\]", r".\1", name) + ".", _floating(model)
    if not (matches := {path for path in paths if (path + ".").startswith(prefix)}):
        raise ValueError(
            f"This model has no parameter {name!r} to {purpose}. It has: {', '.join(paths)}. Only floats and arrays "
            "are parameters, so write a whole number as 2.0, not 2."
        )
    return matches


def declared(model: Model, kind: str) -> set[str]:
    """The paths that the bases list as "positive", "tuned" or "widths"."""
    return {path for name in model.basis.declared(kind) for path in _under(model, f"basis.{name}", f"count as {kind}")}


def to_train(model: Model, trainable: Iterable[str] | None) -> tuple[str, ...]:
    if trainable is None:
        chosen = {"alpha", "beta"} | declared(model, "tuned")
    else:
        names = [trainable] if isinstance(trainable, str) else trainable
        chosen = {path for name in names for path in _under(model, name, "train")}
    if not chosen:
        raise ValueError(f"Expected at least one path in trainable; this model has: {', '.join(_floating(model))}.")
    return tuple(path for path in _floating(model) if path in chosen)
