"""The widths and variances to try before the first step, since the evidence is flat where they are far off."""

from collections.abc import Collection, Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..._arrays.inputs import LabelledRows
from ..._components.component import Component, Composite, named_parts
from ..._runtime.usercode import call_user_code
from ...basis import Transformed
from ...basis._compose import Chained
from ...basis._core import features_of
from ...kernels import Composed
from ...kernels._core import PreparedKernel
from ..model import Model
from .parameters import Tunable

_MULTIPLES_OF_GIVEN = (1, 1 / 3, 3, 1 / 10, 10, 1 / 30, 30)
_MULTIPLES_OF_SPREAD = (1, 1 / 3, 3, 1 / 10, 1 / 30)


def candidates(
    model: Model, trained: Collection[str], sample: LabelledRows, dtype: np.dtype, keeps_proportions: bool
) -> dict[str, Array]:
    """Return values to try for the trained widths and variances, along a new first axis that starts with the given.

    First come multiples of the given widths. Then come multiples of widths that suit the spread of the sample's inputs,
    and the same again with variances that balance the terms of a sum. With `keeps_proportions`, each vector of widths
    is only ever scaled as a whole.
    """
    tunable = Tunable(model)
    leaves = {path: jnp.asarray(leaf) for path, leaf in tunable.by_path().items() if path in trained}
    widths = {path: leaves[path] for path in sorted(tunable.declared("widths") & leaves.keys())}
    variances = {path: leaves[path] for path in sorted(_variance_paths(model) & leaves.keys())}
    groups = [_multiples(widths, variances, _MULTIPLES_OF_GIVEN)]
    if spreads := _spreads(model, widths, sample, dtype):
        widths |= _suited_to(spreads, widths, keeps_proportions)
        groups.append(_multiples(widths, variances, _MULTIPLES_OF_SPREAD))
    if variances:
        groups.append(_multiples(widths, _balanced(model, variances, sample, dtype), _MULTIPLES_OF_SPREAD))
    return jax.tree.map(lambda *values: jnp.concatenate(values), *groups)


def _multiples(widths: dict[str, Array], variances: dict[str, Array], factors: tuple[float, ...]) -> dict[str, Array]:
    """Stack each multiple of the widths, beside the same variances."""
    count = len(factors) if widths else 1
    stacked = {path: jnp.broadcast_to(variance, (count,)) for path, variance in variances.items()}
    for path, width in widths.items():
        stacked[path] = width * np.array(factors, width.dtype).reshape(-1, *[1] * width.ndim)
    return stacked


def _variance_paths(model: Model) -> set[str]:
    """Return the paths of the numbers that scale a kernel's parts."""
    if not model.has_kernel:
        return set()
    tunable = Tunable(model)
    leaves = tunable.by_path()
    return {path for path in tunable.declared("positive") if path.endswith(".variance") and np.ndim(leaves[path]) == 0}


def _balanced(model: Model, variances: dict[str, Array], sample: LabelledRows, dtype: np.dtype) -> dict[str, Array]:
    """Return variances at which each term adds as much to the prior's variance as the terms with none, or as all do.

    A line in years from 1990 has millions of times the variance of the term beside it, which then has no gradient.
    """

    def prior_variance(variances: dict[str, Array]) -> Array:
        kernel = PreparedKernel.of(Tunable(model).with_values(variances).model.kernel, dtype)
        return jnp.average(kernel.variances(kernel.embed(sample.x)), weights=sample.weight).astype(dtype)

    whole, slopes = jax.value_and_grad(prior_variance)(variances)
    fixed_part = prior_variance(jax.tree.map(jnp.zeros_like, variances))
    share = jnp.where(fixed_part > 0, fixed_part, whole)
    return {path: _if_usable(share / slopes[path], variances[path]) for path in variances}


def _if_usable(value: Array, given: Array) -> Array:
    value = value.astype(given.dtype)
    return jnp.where(jnp.isfinite(value) & (value > 0), value, given)


def _spreads(model: Model, widths: dict[str, Array], sample: LabelledRows, dtype: np.dtype) -> dict[str, Array]:
    """Return the spread of the inputs that each width sees, if it is a scalar or has one entry for each of them."""
    if not widths:
        return {}
    root = "kernel" if model.has_kernel else "basis"
    return {
        path: _spread(x.astype(dtype), sample.weight, getattr(reader, "categorical", ()))
        for path, reader, x in _inputs_of_widths(model._component, root, sample.x, dtype)
        if path in widths and x.ndim == 2 and widths[path].shape in ((), x.shape[1:])
    }


def _inputs_of_widths(
    component: Component, path: str, x: Array, dtype: np.dtype
) -> Iterator[tuple[str, Component, Array]]:
    """Yield the path of each width in a basis or a kernel, the part that holds it, and the inputs that this sees."""
    if not isinstance(component, Composite | Transformed):
        yield from ((f"{path}.{name}", component, x) for name in component.declared("widths"))
        return
    yield from ((f"{path}.{name}", component, x) for name in component.widths)
    for name, part in named_parts(component):
        if part.declared("widths") and (inputs := _passed_on(component, part, x, dtype)) is not None:
            yield from _inputs_of_widths(part, f"{path}.{name}", inputs, dtype)


def _passed_on(component: Component, part: Component, x: Array, dtype: np.dtype) -> Array | None:
    """Return the inputs that a component gives to one of its parts, or None if they are not known."""
    if isinstance(component, Composed) and part is component.kernel:
        return features_of(component.basis, x, dtype)
    if isinstance(component, Chained) and part is component.basis:
        return features_of(component.first, x, dtype)
    if isinstance(component, Transformed) and part is component.basis:
        return call_user_code(type(component).transform, component, component.cast_inputs(x, dtype))
    if isinstance(component, Composite) and any(part is reader for reader in component._readers):
        return x
    return None


def _spread(x: Array, weight: Array | None, categorical: Collection[int]) -> Array:
    """Return each column's standard deviation. Two codes count as one apart, whatever their values."""
    weights = jnp.isfinite(x).astype(x.dtype)
    if weight is not None:
        weights *= weight.astype(x.dtype)[:, None]
    shares = weights / weights.sum(0)
    # Measured from one of its values, a constant column has no spread from rounding either.
    offsets = jnp.where(weights > 0, x - jnp.where(weights > 0, x, -jnp.inf).max(0), 0)
    deviations = jnp.sqrt((shares * jnp.square(offsets - (shares * offsets).sum(0))).sum(0))
    return jnp.where(np.isin(np.arange(x.shape[1]), list(categorical)), 1, jnp.nan_to_num(deviations))


def _suited_to(spreads: dict[str, Array], given: dict[str, Array], keeps_proportions: bool) -> dict[str, Array]:
    """Return widths at which a typical row is about one width from the middle of the inputs.

    Parts that see the same inputs, such as the short and the long term of a sum, keep the ratio of their given widths.
    If they started equal, the gradient could never tell them apart.
    """
    radii = jnp.stack([jnp.linalg.norm(spread) for spread in spreads.values()])
    log_sizes = jnp.stack([jnp.log(given[path]).mean() for path in spreads])
    sees_the_same = radii[:, None] == radii
    ratios = jnp.exp(log_sizes - (sees_the_same * log_sizes).sum(1) / sees_the_same.sum(1))
    suited = {}
    for (path, spread), ratio in zip(spreads.items(), ratios, strict=True):
        if keeps_proportions or given[path].ndim == 0:
            width = ratio * given[path] * jnp.linalg.norm(spread / given[path])
        else:
            width = ratio * spread * len(spread) ** 0.5
        suited[path] = _if_usable(width, given[path])  # a constant input says nothing about its width
    return suited
