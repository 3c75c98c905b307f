"""The command's model of a response: `jlr.fit`, or a polynomial tuned by its evidence."""

import argparse
import dataclasses
import warnings

import jax
import numpy as np

import jaxlinreg as jlr

from .encoding import Input, levels_of
from .messages import say
from .runs import Response
from .waiting import note_progress

# With fewer labels than this the evidence alone cannot tell signal from noise.
MIN_TO_TUNE = 6
# Below this share of the labels' variance, a fit has found no signal.
_FAINT = 0.01


def sample_of(x: np.ndarray) -> np.ndarray:
    """Up to about 20,000 rows, for statistics. They are random, since a stride can miss the levels of a grid."""
    rows = slice(None) if len(x) <= 20_000 else np.unique(np.random.RandomState(0).randint(len(x), size=20_000))
    return np.asarray(x[rows], float)


def mixture_in(inputs: list[Input], x: np.ndarray, declared: list[str]) -> list[int]:
    """The positions of the components that --mixture names, or else of those that the rows show."""
    if declared:
        return [j for j, column in enumerate(inputs) if column.key in declared]
    plain = [j for j, column in enumerate(inputs) if column.levels is None and not column.log]
    if found := [plain[j] for j in jlr.design.find_mixture(x[:, plain])] if plain else []:
        say(f"{', '.join(inputs[j].name for j in found)} always have the same sum, so they are taken as a mixture.")
    return found


@dataclasses.dataclass(frozen=True)
class Recipe:
    """How to model a response of these inputs. `mixture` are the positions of components."""

    basis: str
    inputs: list[Input]
    mixture: list[int]
    seed: int

    @classmethod
    def of(cls, options: argparse.Namespace, inputs: list[Input], x: np.ndarray, declared: list[str]) -> "Recipe":
        return cls(
            options.basis, inputs, [] if options.basis == "smooth" else mixture_in(inputs, x, declared), options.seed
        )

    def terms(self, x: np.ndarray, standardise: bool = False, additive: tuple[int, ...] = ()) -> "jlr.design.Terms":
        names, levels = [column.label for column in self.inputs], levels_of(self.inputs)
        return jlr.design.Terms(
            x, self.basis, names=names, levels=levels, mixture=self.mixture, additive=additive, standardise=standardise
        )

    def untuned(self, y: np.ndarray, x: np.ndarray) -> "jlr.Model":
        """A polynomial with a signal as large as the labels' spread, and a tenth of that variance as noise."""
        terms, variance = self.terms(x, True), (y.var() if len(y) and np.ptp(y) else np.square(y[:1]).sum()) or 1.0
        level = np.where(np.arange(terms.size()) < max(len(self.mixture), 1), y.mean() if len(y) else 0, 0)
        return jlr.Model(terms, alpha=1 / variance, beta=10 / variance, prior_mean=level)

    def __call__(self, x: np.ndarray, y: np.ndarray, *, pool: np.ndarray | None = None) -> "jlr.Posterior":
        if self.basis == "smooth":
            key = jax.random.key(self.seed) if self.seed else None
            return jlr.fit(x, y, pool=pool, categorical=list(levels_of(self.inputs)), key=key)
        model = self.untuned(y, x if pool is None else np.concatenate([x, sample_of(pool)]))
        distinct = np.sort(np.unique(np.column_stack([x, y]), return_index=True, axis=0)[1])
        if len(y) < MIN_TO_TUNE or np.ptp(y) == 0:
            cause = f"Tuning needs {MIN_TO_TUNE} labels" if len(y) < MIN_TO_TUNE else "Every label is the same"
            _assume(f"{cause}, so the model keeps its default settings and its standard deviations are rough.")
            return jlr.condition(model, x, y)
        if copies := len(y) - len(distinct):
            _assume(f"{copies:,} exact copies of rows, labels included, count once in tuning the noise.")
        with warnings.catch_warnings(record=True, action="always", category=jlr.AssumptionWarning) as collapsed:
            tuned = jlr.tune(model, x[distinct], y[distinct]).model
        if collapsed and len(np.unique(x, axis=0)) <= model.basis.size():  # type: ignore[attr-defined]
            _assume("The polynomial can pass through every run, so its standard deviations rest on default settings.")
            tuned = model
        return jlr.condition(tuned, x, y)

    def fitted(self, response: Response, pool: np.ndarray | None) -> "jlr.Posterior":
        note_progress(f"Fitting {response.label}")
        return self(response.x, response.y, pool=pool)

    def for_picking(
        self, posterior: "jlr.Posterior | None", response: Response | None, pool: np.ndarray
    ) -> "jlr.Posterior":
        """The posterior, unless there is none, or it saw only noise and would pick one kind of run over and over."""
        first = np.asarray(pool[:1], float)
        if posterior is None or response is None:
            with warnings.catch_warnings(action="ignore", category=jlr.AssumptionWarning):
                model = self(first, np.zeros(1), pool=pool).model
            return jlr.condition(model, first, np.zeros(1), sample_weight=0)
        if self.basis == "smooth":
            return posterior
        model = self.untuned(response.y, np.concatenate([response.x, sample_of(pool)]))
        if 1 / float(posterior.model.alpha) > _FAINT / float(model.alpha):
            return posterior
        say("warning: The labels so far look like noise, so the picks use the default settings, which spread them out.")
        return jlr.condition(model, response.x, response.y)


def _assume(message: str) -> None:
    warnings.warn(message, jlr.AssumptionWarning, stacklevel=2)


def criterion_named(name: str, labelled: np.ndarray | None = None) -> "jlr.criteria.Criterion":
    if name == "coverage":
        return jlr.criteria.Coverage(labelled)
    kinds = {
        "i": jlr.criteria.IOptimal,
        "v": jlr.criteria.Variance,
        "d": jlr.criteria.DOptimal,
        "a": jlr.criteria.AOptimal,
    }
    return kinds[name[0]]()
