"""Find a model's parameters by their paths, such as "kernel.kernels.0.width", or by their names, such as "width"."""

import re
from collections.abc import Iterable

import jax
import jax.numpy as jnp
from jax import Array


def leaves_by_path(tree: object) -> dict[str, Array]:
    """Return every leaf by its path, in the order in which JAX flattens them."""
    return {path_text(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def path_text(keys: jax.tree_util.KeyPath) -> str:
    """Return JAX's path of a node as text, with a dot between its steps."""
    return jax.tree_util.keystr(keys, simple=True, separator=".")


def parameter_paths(leaves: dict[str, Array]) -> list[str]:
    """Return the paths that can be trained: those of floating-point leaves, but not of `prior` or a constant mean.

    `prior` is a Model's given Gaussian over its weights. A constant mean is the leaf "prior_mean" itself. The leaves
    under it belong to a mean function, and can be trained.
    """
    return [
        path
        for path, leaf in leaves.items()
        if jnp.issubdtype(jax.typeof(leaf).dtype, jnp.floating) and not re.match(r"prior\.|prior_mean$", path)
    ]


def matching_paths(paths: list[str], names: Iterable[str], purpose: str, *, at_any_depth: bool = False) -> set[str]:
    """Return the paths that are at or under these names. Raise if a name matches none.

    With `at_any_depth`, a name that begins no path may match further in, so "period" matches "kernel.kernels.1.period".
    `purpose` is a verb for the error message, such as "train".
    """
    chosen = set()
    for name in names:
        prefix = re.sub(r"\[(\d+)\]", r".\1", name) + "."  # So "bases[0]" means "bases.0".
        matches = {path for path in paths if f"{path}.".startswith(prefix)}
        if at_any_depth and not matches:
            matches = {path for path in paths if f".{prefix}" in f"{path}."}
        if not matches:
            raise ValueError(
                f"This model has no parameter {name!r} to {purpose}. It has: {', '.join(paths)}. Only floats and "
                "arrays are parameters, so write a whole number as 2.0, not 2."
            )
        chosen |= matches
    return chosen
