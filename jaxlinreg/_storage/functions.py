"""Save and restore the bases that hold a user's function, which are `basis.Function` and `basis.Gradient`.

A function that is a model's `prior_mean` is held as a `Function` too. These bases hold their fields in *traceable*
form, in which each leaf that is not an array is wrapped, so that jit takes it as static.

A file never holds the function itself. Of such a basis's `fn` and `params`, each of which may be a pytree, it keeps

- {"whole": value}, if the value is made only of plain containers, arrays and JSON scalars, or
- {"leaves": [arrays]} for anything else, such as a function or a neural network's module.

The user passes the function back to `load`, and it supplies the structure that the leaves go into.
"""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from .. import basis
from .._inference.weights.posterior import Posterior
from .._runtime.usercode import as_traceable, from_traceable

UserFunction = Callable[..., jax.Array]
BASES_WITH_CODE = (basis.Function, basis.Gradient)


class MissingCodeError(Exception):
    """The file is sound, but the functions passed with it do not fit. `load` puts the path before the message."""


def count_functions(obj: object) -> int:
    """Return the number of distinct user functions in an object.

    If it is more than one, `load` needs a list, with a function for each basis, even where two bases share one.
    """
    # Flattening a posterior could compute its factor, so only its model is searched.
    parts = jax.tree.leaves(obj, is_leaf=lambda part: isinstance(part, (*BASES_WITH_CODE, Posterior)))
    models = [part.model for part in parts if isinstance(part, Posterior)]
    parts += jax.tree.leaves(models, is_leaf=lambda part: isinstance(part, BASES_WITH_CODE))
    # A function is static, so it is part of its tree's structure, and distinct functions have distinct structures.
    return len({jax.tree.structure(part.fn) for part in parts if isinstance(part, BASES_WITH_CODE)})


def without_code(tree: Any) -> dict[str, Any]:
    """Return what a file can keep of a basis's `fn` or `params`: the whole of it, or else its leaves."""
    whole = from_traceable(tree)  # This unwraps the leaves that were made static for jit.
    if _is_plain_data(whole):
        return {"whole": whole}
    return {"leaves": [jax.random.key_data(leaf) if _is_random_key(leaf) else leaf for leaf in jax.tree.leaves(tree)]}


def _is_plain_data(value: Any) -> bool:
    """Say whether a value is made only of lists, tuples, dicts with text keys, arrays of numbers and JSON scalars."""
    if type(value) is dict:
        return all(map(_is_plain_data, value.values())) and all(type(key) is str for key in value)
    if type(value) in (list, tuple):
        return all(map(_is_plain_data, value))
    if value is None or isinstance(value, bool | int | float | str):
        return True
    return isinstance(value, jax.Array | np.ndarray | np.generic) and not _is_random_key(value)


def _is_random_key(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def with_code(fields: dict[str, Any], functions: Iterator[UserFunction]) -> dict[str, Any]:
    """Return the `fn` and `params` of a basis, from its saved fields and the next function that was passed back.

    The user may pass back a bare function, or a whole Function or Gradient basis. Either is the *template*, which gives
    the tree structure for a field that was saved as leaves.
    """
    function = next(functions, None)
    if function is None:
        raise MissingCodeError(
            "holds a Function or Gradient basis or a function as prior_mean, and no code. Pass each function back, in "
            "order, as load(path, fn)"
        )
    template = function if isinstance(function, BASES_WITH_CODE) else basis.Function(function)
    params = _restore(fields["params"], template.params, name="params")
    fn = _restore(fields["fn"], template.fn, name="fn")
    # The constructor wraps the function as a basis must hold it.
    return {"fn": basis.Function(from_traceable(fn), params).fn, "params": params}


def _restore(saved: dict[str, Any], template: Any, name: str) -> Any:
    """Undo `without_code` for the field with this name.

    A value that was saved whole needs no template. Otherwise the saved leaves replace the template's leaves, and must
    match them in number and shapes.
    """
    if "whole" in saved:
        return as_traceable(saved["whole"])
    template_leaves, structure = jax.tree.flatten(template)
    leaves = [
        jax.random.wrap_key_data(leaf, impl=jax.random.key_impl(template_leaf))
        if _is_random_key(template_leaf)
        else leaf
        for template_leaf, leaf in zip(template_leaves, saved["leaves"], strict=False)
    ]
    has_same_count = len(template_leaves) == len(saved["leaves"])
    if not has_same_count or list(map(np.shape, template_leaves)) != list(map(np.shape, leaves)):
        raise MissingCodeError(
            f"holds other arrays in `{name}` than what was passed. "
            "Pass basis.Function(fn, params), with both like the saved ones"
        )
    return jax.tree.unflatten(structure, leaves)
