"""The grid of widths (length scales) and variances that `tune` tries before its first step.

The marginal likelihood is flat where these are far off, so a descent from there would go nowhere. Parameters are named
by their *paths* in the model, such as "basis.bases.0.width". The *spread* of an input is its standard deviation. A
*variance* is the parameter that multiplies one term of a kernel. The *sample* is some of the labelled rows, and its
`weight` is how many times each counts, or None for once.
"""

from collections.abc import Collection, Iterator, Set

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
from ...kernels._core import KernelOfFeatures, PreparedKernel
from ..model import Model
from .parameters import Tunable

# These empirical factors multiply the model's given widths, and the widths that suit the inputs' spread.
_MULTIPLES_OF_GIVEN = (1, 1 / 3, 3, 1 / 10, 10, 1 / 30, 30)
_MULTIPLES_OF_SPREAD = (1, 1 / 3, 3, 1 / 10, 1 / 30)


def build_grid(
    model: Model,
    trained: Collection[str],
    sample: LabelledRows,
    dtype: np.dtype,
    keeps_width_ratios: bool,
    variance_paths: Set[str] = frozenset(),
) -> dict[str, Array]:
    """Return values to try for the trained widths and variances, by path, and stacked along a new first axis.

    The grid is empty if `trained` has no path of a width or a variance. Otherwise it has up to three groups:

    1. multiples of the given widths, beginning with the model as it is;
    2. if the inputs' spread is known, multiples of widths that suit it;
    3. if variances are trained, multiples of the widths of group 2 (or else 1), with variances that balance the terms.

    `variance_paths` come from `kernel_variance_paths`, and a basis has none. With `keeps_width_ratios`, each vector of
    widths is only ever scaled as a whole.
    """
    tunable = Tunable(model)
    leaves = {path: jnp.asarray(leaf) for path, leaf in tunable.by_path().items() if path in trained}
    widths = {path: leaves[path] for path in sorted(tunable.declared_paths("widths") & leaves.keys())}
    variances = {path: leaves[path] for path in sorted(variance_paths & leaves.keys())}
    groups = [_multiples(widths, variances, _MULTIPLES_OF_GIVEN)]
    spreads = _input_spreads(model, widths, sample, dtype)
    if spreads:
        widths |= _widths_for_spreads(spreads, widths, keeps_width_ratios)
        groups.append(_multiples(widths, variances, _MULTIPLES_OF_SPREAD))
    if variances:
        balanced = _balanced_variances(model, variances, sample, dtype)
        groups.append(_multiples(widths, balanced, _MULTIPLES_OF_SPREAD))
    return jax.tree.map(lambda *values: jnp.concatenate(values), *groups)


def _multiples(widths: dict[str, Array], variances: dict[str, Array], factors: tuple[float, ...]) -> dict[str, Array]:
    """Return the widths times each factor, along a new first axis, and the variances repeated to match."""
    count = len(factors) if widths else 1
    stacked = {path: jnp.broadcast_to(variance, (count,)) for path, variance in variances.items()}
    for path, width in widths.items():
        stacked[path] = width * np.array(factors, width.dtype).reshape(-1, *[1] * width.ndim)
    return stacked


def kernel_variance_paths(model: Model) -> set[str]:
    """Return the paths of the numbers that scale the parts of a model's kernel."""
    tunable = Tunable(model)
    leaves = tunable.by_path()
    return {
        path for path in tunable.declared_paths("positive") if path.endswith(".variance") and np.ndim(leaves[path]) == 0
    }


def _balanced_variances(
    model: Model, variances: dict[str, Array], sample: LabelledRows, dtype: np.dtype
) -> dict[str, Array]:
    """Return variances at which each term of a kernel adds an equal amount to the rows' average prior variance.

    That amount is the sum over the terms that have no trained variance. If that sum is 0, it is the sum over all terms.
    Without this, a linear trend in calendar years (about 2000) has millions of times the variance of the other terms,
    whose gradients then vanish.
    """

    def prior_variance(variances: dict[str, Array]) -> Array:
        kernel = PreparedKernel.of(Tunable(model).with_values(variances).model.kernel, dtype)
        return jnp.average(kernel.variances(kernel.embed(sample.x)), weights=sample.weight).astype(dtype)

    # A term adds its variance times its slope, so the variance amount / slope makes it add `amount`.
    whole, slopes = jax.value_and_grad(prior_variance)(variances)
    fixed_part = prior_variance(jax.tree.map(jnp.zeros_like, variances))
    amount = jnp.where(fixed_part > 0, fixed_part, whole)
    return {path: _positive_or(amount / slopes[path], variances[path]) for path in variances}


def _positive_or(value: Array, fallback: Array) -> Array:
    """Return the value where it is finite and positive, and the fallback elsewhere, in the fallback's type."""
    value = value.astype(fallback.dtype)
    return jnp.where(jnp.isfinite(value) & (value > 0), value, fallback)


def _input_spreads(model: Model, widths: dict[str, Array], sample: LabelledRows, dtype: np.dtype) -> dict[str, Array]:
    """Return, by each width's path, the spread of each input column that the width applies to.

    A width is left out unless it is a scalar or has one entry per column, and its inputs are a known matrix.
    """
    if not widths:
        return {}
    return {
        path: _column_spreads(x.astype(dtype), sample.weight, categorical=getattr(holder, "categorical", ()))
        for path, holder, x in inputs_of_widths(model._component, model._component_name, sample.x, dtype)
        if path in widths and x.ndim == 2 and widths[path].shape in ((), x.shape[1:])
    }


def inputs_of_widths(
    component: Component, path: str, x: Array, dtype: np.dtype
) -> Iterator[tuple[str, Component, Array]]:
    """Yield the path of each width in a basis or a kernel, the part that holds it, and that part's inputs."""
    # Only these two kinds have parts. `component.widths` names a component's own widths, and `declared_paths("widths")`
    # gives the paths of its widths at any depth.
    if not isinstance(component, Composite | Transformed):
        yield from ((f"{path}.{name}", component, x) for name in component.declared_paths("widths"))
        return
    yield from ((f"{path}.{name}", component, x) for name in component.widths)
    for name, part in named_parts(component):
        if not part.declared_paths("widths"):
            continue
        inputs = _inputs_of_part(component, part, x, dtype)
        if inputs is not None:
            yield from inputs_of_widths(part, f"{path}.{name}", inputs, dtype)


def _inputs_of_part(component: Component, part: Component, x: Array, dtype: np.dtype) -> Array | None:
    """Return the inputs that a component gives to one of its parts, or None if they are not known.

    The first two cases apply a kernel or a basis to another basis's features. `_input_parts` get the inputs unchanged.
    """
    if isinstance(component, KernelOfFeatures) and part is component.kernel:
        return features_of(component.basis, x, dtype)
    if isinstance(component, Chained) and part is component.basis:
        return features_of(component.first, x, dtype)
    if isinstance(component, Transformed) and part is component.basis:
        return call_user_code(type(component).transform, component, component.cast_inputs(x, dtype))
    if isinstance(component, Composite) and any(part is reader for reader in component._input_parts):
        return x
    return None


def _column_spreads(x: Array, weight: Array | None, categorical: Collection[int]) -> Array:
    """Return each column's standard deviation, or 1 for a categorical column, whose codes are not distances."""
    weights = jnp.isfinite(x).astype(x.dtype)
    if weight is not None:
        weights *= weight.astype(x.dtype)[:, None]
    shares = weights / weights.sum(0)
    # Subtracting each column's maximum makes a constant column exactly zero, so rounding gives it no spread.
    offsets = jnp.where(weights > 0, x - jnp.where(weights > 0, x, -jnp.inf).max(0), 0)
    deviations = jnp.sqrt((shares * jnp.square(offsets - (shares * offsets).sum(0))).sum(0))
    return jnp.where(np.isin(np.arange(x.shape[1]), list(categorical)), 1, jnp.nan_to_num(deviations))


def _widths_for_spreads(
    spreads: dict[str, Array], widths: dict[str, Array], keeps_width_ratios: bool
) -> dict[str, Array]:
    """Return widths at which a typical row is about one width from the middle of the inputs.

    Each has ‖spread / width‖ = 1 / ratio, with the norm over the columns. The ratio is 1 unless several parts see the
    same inputs, such as the short and the long term of a sum. It is then the geometric mean of a part's given widths,
    relative to that of all those parts. If they started equal, the gradient could never tell them apart.
    """
    spread_norms = jnp.stack([jnp.linalg.norm(spread) for spread in spreads.values()])
    log_widths = jnp.stack([jnp.log(widths[path]).mean() for path in spreads])
    # Parts whose spreads have equal norms are taken to have the same inputs.
    sees_the_same = spread_norms[:, None] == spread_norms
    ratios = jnp.exp(log_widths - (sees_the_same * log_widths).sum(1) / sees_the_same.sum(1))
    suited = {}
    for (path, spread), ratio in zip(spreads.items(), ratios, strict=True):
        if keeps_width_ratios or widths[path].ndim == 0:
            width = ratio * widths[path] * jnp.linalg.norm(spread / widths[path])
        else:
            width = ratio * spread * len(spread) ** 0.5
        suited[path] = _positive_or(width, widths[path])  # A constant input says nothing about its width.
    return suited
