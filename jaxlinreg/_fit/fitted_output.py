"""One output's belief: its draft, conditioned in a precision that suffices, with intervals that are calibrated."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, cast

import jax
import numpy as np
from scipy.special import chdtri

from .._arrays.hashes import hashes_of
from .._arrays.inputs import LabelledRows, default_float
from .._inference.beliefs import Separate, SingleBelief
from .._inference.conditioning import condition
from .._inference.model import Model, noting_float64_columns
from .._inference.precision import precision_for
from .._inference.prediction import predict, predict_mean
from .._inference.process.iterative import solved_means
from .._inference.process.on_host import HostFactor, means_on_host
from .._inference.process.process import Process, with_mean
from .._preprocessing.inputs import stable_sample
from .._runtime.pytree import replace
from ..basis import Basis, Identity
from ..kernels import Composed, Kernel
from .constants import CALIBRATING_ROWS, OPTIMISM, PROCESS_ROWS
from .temperature import with_temperature
from .tuned_model import Capacity, Recipe, TunedModel, in_float64
from .warp import Scale

NORMAL_95 = 1.959964


class LeftOut(NamedTuple):
    """Some labelled rows' positions, their errors when they are not known, and those errors' variances."""

    rows: np.ndarray
    errors: np.ndarray
    variances: np.ndarray


@dataclasses.dataclass(frozen=True)
class FittedOutput:
    """`belief` is about `labels`, which are on `scale`, at the encoded inputs x. Row i has noise_scale[i] / β."""

    belief: SingleBelief
    x: np.ndarray
    labels: np.ndarray
    noise_scale: np.ndarray
    draft: TunedModel
    capacity: Capacity
    seed: int
    left_out: LeftOut | None = None
    #: What earlier tasks predict, at the same inputs.
    earlier: Basis | None = None

    @property
    def scale(self) -> Scale:
        return self.draft.scale

    @property
    def model(self) -> Model:
        return self.belief._models[0]

    @property
    def noise(self) -> float:
        return 1 / float(self.model.beta)

    def given(self, rows: np.ndarray, model: Model | None = None) -> "FittedOutput":
        """Conditioned on these of its rows, which must be few enough to factor."""
        return self._conditioned(rows, model or self.model)[0]

    def _conditioned(self, rows: np.ndarray, model: Model) -> tuple["FittedOutput", HostFactor | None]:
        if len(rows) == 0:
            return dataclasses.replace(self, belief=model), None
        with precision_for(model):
            if not model.has_kernel:
                data = self._data(rows, model.beta.dtype)
                return dataclasses.replace(self, belief=condition(model, data.x, data.y, noise_scale=data.scale)), None
            factored = HostFactor.of(model, self.x[rows], self.labels[rows], self.noise_scale[rows], self.capacity.room)
            process = factored.process(self.capacity.room, self.capacity.n_covariance)
        return dataclasses.replace(self, belief=process), factored

    def _data(self, rows: np.ndarray, dtype: np.dtype) -> LabelledRows:
        x, y, noise_scale = (jax.device_put(own[rows].astype(dtype)) for own in (self.x, self.labels, self.noise_scale))
        return LabelledRows(x, y, None, noise_scale)

    def sample(self, size: int) -> np.ndarray:
        return stable_sample(np.ones(len(self.x), bool), size, self.seed)

    @property
    def factored_rows(self) -> np.ndarray:
        return self.sample(self.capacity.n_exact if self.model.has_kernel else len(self.x))

    def widened(self) -> "FittedOutput":
        """With a model that computes in float64, for inputs that need it. It must be conditioned again."""
        with in_float64():
            model = jax.tree.map(functools.partial(_in_dtype, dtype=default_float()), self.model)
        return self.with_model(replace(model, _result_dtype=model._result_dtype or self.model.beta.dtype.name))

    def with_model(self, model: Model) -> "FittedOutput":
        """For a model that changes no mean at the encoded inputs."""
        return dataclasses.replace(
            self, belief=model if isinstance(self.belief, Model) else replace(self.belief, model=model)
        )

    def on_a_sample(self) -> "FittedOutput":
        """Conditioned on as many rows as can be factored, with the leave-one-out errors of some."""
        rows = self.factored_rows
        output, factored = self._conditioned(rows, self.model)
        if factored is None:
            return output
        count = min(self.capacity.n_left_out, len(rows))
        left_out = LeftOut(rows[-count:], *factored.left_out_errors(count))
        return dataclasses.replace(output, left_out=left_out)

    def on_every_row(self) -> "FittedOutput":
        """Past the rows that can be factored, the mean is still that of them all, and some are held out once."""
        n = len(self.x)
        model = self.model
        if n <= self.capacity.n_exact or not model.has_kernel:
            return self.on_a_sample()
        order = self.sample(n)
        held = order[-min(self.capacity.n_left_out, n // 16 + 1) :]
        output = self.given(order[: min(self.capacity.n_exact, n - len(held))])
        with in_float64():
            means = solved_means(model, self._data(order, default_float()), len(held))
        process = cast(Process, output.belief)
        with precision_for(model):
            whole, partial = (with_mean(process, mean) for mean in means)
        found = predict(partial, self.x[held])
        latent = np.asarray(found.latent_variance, float).reshape(len(held), -1)[:, 0]
        left_out = LeftOut(
            held, self.labels[held] - np.asarray(found.mean), latent + self.noise * self.noise_scale[held]
        )
        return dataclasses.replace(output, belief=whole, left_out=left_out)

    def calibrated(self) -> "FittedOutput":
        if (left_out := self.left_out) is None or np.ptp(self.labels) == 0:
            return self
        model, draft = self.model, self.draft
        if draft.classes is not None:
            labels = self.labels[left_out.rows]
            fitted = labels - left_out.errors * (self.noise / left_out.variances)[:, None]
            classes = with_temperature(draft.classes, labels, labels - left_out.errors, fitted)
            return self.with_model(replace(model, _classes=classes))
        # Where most replicates agree exactly, the 95% quantile of the errors does not see those that differ.
        inflation = max(_inflation(left_out, draft), _pure_error(self.x, self.labels, self.noise_scale) / self.noise)
        with precision_for(model):
            alpha, beta = (
                jax.device_put(np.asarray(np.asarray(own) / inflation, own.dtype)) for own in (model.alpha, model.beta)
            )
        return self.with_model(replace(model, alpha=alpha, beta=beta))

    def reverting_to(self, level: float) -> "FittedOutput":
        """Returns it with a mean that goes back to this level far from every label. It needs the default model."""
        kernel_of = cast(Callable[[], Kernel], self.draft.kernel_with_known_level)
        with in_float64():
            changes = jax.tree.map(
                functools.partial(_in_dtype, dtype=self.model.beta.dtype), (kernel_of(), float(level))
            )
        return self.given(self.factored_rows, replace(self.model, kernel=changes[0], prior_mean=changes[1]))

    def guided_by(self, earlier: Basis | None) -> "FittedOutput":
        with precision_for(self.model):
            own = jax.tree.map(functools.partial(_in_dtype, dtype=self.model.beta.dtype), earlier)
        return dataclasses.replace(self, earlier=own)

    def means(self, x: np.ndarray) -> np.ndarray:
        if not isinstance(self.belief, Process):
            return np.asarray(predict_mean(self.belief, x), float)
        with precision_for(self.belief):
            return means_on_host(self.belief, x)

    def interval(self, x: np.ndarray) -> np.ndarray:
        """The medians of new labels and the ends of their 95% intervals, (3, rows), in the labels' units."""
        found = jax.tree.map(functools.partial(np.asarray, dtype=float), predict(self.belief, x))
        return self.scale.back(found.mean + NORMAL_95 * np.array([[0], [-1], [1]]) * np.sqrt(found.variance))

    def reading(self, wrap: Callable[[Basis], Basis]) -> "FittedOutput":
        """With a model whose inputs go through wrap(basis) first."""
        model = self.model
        with precision_for(model):
            output = self if self.earlier is None else dataclasses.replace(self, earlier=wrap(self.earlier))
            if model.has_kernel:
                return output.with_model(replace(model, kernel=Composed(model.kernel, wrap(Identity()))))
            return output.with_model(replace(model, basis=wrap(model.basis)))


def _inflation(left_out: LeftOut, draft: TunedModel) -> float:
    """What all variances are multiplied by, so that 95% intervals cover 95% of the labels that are left out.

    The hyperparameters were tuned on those same labels, so it also allows for how much that flatters them.
    """
    n = len(draft.x)
    ratio = np.quantile(np.square(left_out.errors) / left_out.variances, 0.95) / NORMAL_95**2
    least = 1 if draft.known_noise.any() else 0.01
    optimism = 1 + OPTIMISM[0] / min(n, PROCESS_ROWS) ** 0.5 + OPTIMISM[1] * draft.n_fitted / n
    return float(max(ratio, least) ** min(n / CALIBRATING_ROWS, 1) * optimism)


def _pure_error(x: np.ndarray, labels: np.ndarray, noise_scale: np.ndarray) -> float:
    """Returns a 95% lower bound on the noise variance from the scatter among replicates, or 0 if there are none."""
    _, settings = np.unique(hashes_of(np.ascontiguousarray(x)).view(np.uint64)[:, 0], return_inverse=True)
    if (freedom := len(x) - settings.max() - 1) == 0:
        return 0.0
    means = np.bincount(settings, labels / noise_scale) / np.bincount(settings, 1 / noise_scale)
    return float((np.square(labels - means[settings]) / noise_scale).sum() / chdtri(freedom, 0.05))


def unconditioned(drafts: Sequence[TunedModel], recipe: Recipe) -> list[FittedOutput]:
    """If float32 is too little for any of them, they all compute in float64."""
    survey, dtype = recipe.survey, recipe.dtype
    if recipe.precision == "float32":
        drafts = [draft.with_noise_for_float32(recipe) for draft in drafts]
    with in_float64():
        has_float64 = default_float() == np.float64
        has_wide_results = any(draft.results_outgrow_float32 for draft in drafts)
        is_wide = has_float64 and (has_wide_results or any(draft.outgrows_float32(recipe) for draft in drafts))
        result_dtype = ("float64" if has_wide_results else dtype.name) if is_wide else None
        outputs = []
        for draft in drafts:
            model = replace(
                draft.model, beta=np.float64(1 / draft.noise), _result_dtype=result_dtype, _classes=draft.classes
            )
            model = jax.tree.map(functools.partial(_in_dtype, dtype=np.dtype(float) if is_wide else dtype), model)
            if is_wide:
                model = noting_float64_columns(model, np.concatenate([draft.x, survey.unlabelled], dtype=float))
            noise_scale = (draft.noise_shares / float(draft.model.beta) + np.square(draft.known_noise)) / draft.noise
            outputs.append(FittedOutput(model, draft.x, draft.labels, noise_scale, draft, recipe.capacity, recipe.seed))
    return outputs


def _in_dtype(leaf: object, dtype: np.dtype) -> object:
    """On the host, which compiles nothing."""
    is_float = isinstance(leaf, float) or getattr(leaf, "dtype", None) in (np.float32, np.float64)
    return jax.device_put(np.asarray(leaf, dtype)) if is_float else leaf


def joined(outputs: Sequence[FittedOutput], names: tuple[str, ...], sample: np.ndarray) -> Separate:
    """Its lead is the output whose latent variance, at some rows, is the greatest share of its labels'."""
    shares = [0.0] * len(outputs)
    for number, output in enumerate(outputs if len(outputs) > 1 else ()):
        latent = np.asarray(predict(output.belief, np.concatenate([output.x[:1], sample[:255]])).latent_variance, float)
        variance = output.labels.var() if len(output.labels) else 0
        shares[number] = latent.mean() / (variance or np.inf)
    return Separate(tuple(output.belief for output in outputs), names, int(np.argmax(shares)))
