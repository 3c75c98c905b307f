"""`fit` goes from raw tables to a calibrated belief in five steps: validate, preprocess, tune, condition and calibrate.

To *calibrate* is to scale the variances, or the classes' probabilities, to match the errors at rows that are left out.
"The model of fit and suggest" in docs/methods.md gives the equations.
"""

from collections.abc import Iterable
from typing import cast

import numpy as np
from jax import Array

from .._arrays.inputs import is_traced
from .._inference.beliefs import Separate
from .._inference.model import Model, with_columns_resolved
from .._inference.process.process import Process
from .._inference.weights.posterior import Posterior
from .._preprocessing.inputs import fit_preprocessing
from .._runtime.types import Table
from .arguments import FitData, read_fit_arguments
from .constants import FIT_FACTORED_ROWS, FIT_LEFT_OUT_ROWS, FIT_TUNING_ROWS, Hyperprior
from .doubtful import mark_missing_codes, without_slips
from .fitted_output import FittedOutput, join_outputs, unconditioned_outputs
from .labels import Bounds, BoundsByOutput
from .tuned_model import ModelSettings, RowLimits, TunedModel, tune_output


def fit(
    x: Table,
    y: Table,
    *,
    pool: Table | None = None,
    categorical: Iterable[int | str] | None = None,
    key: Array | None = None,
    n_centers: int | None = None,
    model: str | Model = "smooth",
    additive: Iterable[int | str] | None = None,
    classes: bool | None = None,
    noise: Table | None = None,
    missing: str = "refuse",
    label_range: BoundsByOutput | Bounds | None = None,
) -> Process | Posterior | Separate:
    """Tune a model's hyperparameters, condition it on the labels, and return the belief (the posterior).

    The default is a Gaussian process, whose widths (length scales) and noise are tuned by the evidence (log marginal
    likelihood) and their priors. The belief is a Process, or for a basis a Posterior, or for several outputs a
    Separate. It takes raw inputs, and predicts in the labels' units. This runs on the host, and not under jit.

    Args:
        x: inputs, (n, d) or (n,), or a table: a data frame, a dict of columns or a list of dicts. Its text columns are
            categorical, and later tables are matched to it by column name.
        y: labels, (n,), or (n, t) for outputs that each get their own model. Those may have NaN for a label that is
            missing.
        pool: inputs that the model will be asked about (a candidate set), (rows, d), in memory or on disk. They set the
            columns' scales, and the levels of categorical columns.
        categorical: positions or names of the columns whose numbers are codes for levels.
        key: a JAX random key, for the rows that are sampled. The same arguments give the same result.
        n_centers: the most labelled rows that the variances are conditioned on, up to 6,144. The mean uses every label.
        model: "smooth", or a polynomial with the terms of `design.Terms`: "linear", "interactions" or "quadratic".
            Or a Model of your own, which is tuned from that start on the inputs as they are.
        additive: positions or names of columns, such as an experimental block's, that add to the label and interact
            with nothing.
        classes: whether the labels are classes, for `classify`. By default text and a pandas Categorical are.
            With True, a table of true and false gives each row any number of classes.
        noise: each label's known standard deviation, in y's shape and units. The model may add more of its own.
            Such a label is never dropped as a typo or a missing code. With 0 for every label, they are exact.
        missing: "refuse", or "fill" to accept NaN in the inputs. The belief then accepts NaN too.
        label_range: (low, high) for the labels that are possible, with None for an open side, or a dict of those by
            output. A label outside it is an error. `predict`, `predict_mean` and `leave_one_out` clip their means to
            it. It changes nothing else, so variances, joint Gaussians, draws and criteria are as without it.

    >>> belief = jlr.fit([1.0, 2.0, 3.0, 4.0, 5.0, 6.0], [12.1, 13.9, 16.0, 18.1, 19.9, 22.0])
    >>> round(float(jlr.predict(belief, [3.5]).mean[0]))
    17
    """
    if is_traced((x, y, key)):
        raise TypeError(
            "fit chooses a model from the data's values, so it cannot be traced. Under jit, use tune and condition."
        )
    data = read_fit_arguments(x, y, pool, categorical, key, n_centers, model, classes, noise, missing, label_range)
    model = with_columns_resolved(model, data.schema)  # A kernel may name its columns, which are looked up here.
    settings = _preprocess(data, model, additive, n_centers)
    tuned_models = _tune_each_output(data, settings)
    conditioned = [prior.conditioned_on_all() for prior in unconditioned_outputs(tuned_models, settings)]
    calibrated = [fitted.calibrated() for fitted in conditioned]
    return _belief_for_the_caller(calibrated, data, settings)


def _preprocess(
    data: FitData, model: str | Model, additive: Iterable[int | str] | None, n_centers: int | None
) -> ModelSettings:
    """Find how to fill and standardise the inputs, and return that with the model's other settings."""
    preprocessing = fit_preprocessing(
        data.x[data.is_usable],  # A row with a missing code among its inputs is unusable, unless gaps are filled.
        data.pool_summary,
        data.schema,
        data.takes_missing,
        data.seed,
        is_quiet=isinstance(model, Model),  # Do not warn of constant columns, as the caller's model takes them all.
    )
    return ModelSettings(
        preprocessing=preprocessing,
        seed=data.seed,
        model=model,
        additive=tuple(sorted(data.schema.positions(additive, "additive"))),
        prior=Hyperprior(),
        n_tuning_rows=FIT_TUNING_ROWS,
        dtype=data.dtype,
        row_limits=RowLimits(n_factored=n_centers or FIT_FACTORED_ROWS, max_calibration_rows=FIT_LEFT_OUT_ROWS),
    )


def _tune_each_output(data: FitData, settings: ModelSettings) -> list[TunedModel]:
    """Tune a model for each output. Leave out missing labels, and with a warning, missing codes and typos."""
    is_missing_code = mark_missing_codes(data.labels)
    labels = data.labels.replaced(is_missing_code, np.nan)
    tuned_models = []
    for output_labels in labels.by_output():
        # A quantity has one column. Classes have an indicator column each, and the first serves for all.
        rows = np.flatnonzero(data.is_usable & ~np.isnan(output_labels.columns[:, 0]))
        # A slip is a likely typo: a label far outside the rest, which the inputs do not explain.
        rows = without_slips(data.x, output_labels, rows, data.schema.categories)
        tuned_models.append(tune_output(settings, data.x, output_labels, rows))
    return tuned_models


def _belief_for_the_caller(
    fitted_outputs: list[FittedOutput], data: FitData, settings: ModelSettings
) -> Process | Posterior | Separate:
    """Return one belief, which takes tables like the caller's x, and predicts in the shape of the caller's y."""
    is_callers_model = isinstance(settings.model, Model)
    fitted_outputs = [
        fitted.taking_tables(data.schema, is_callers_model).with_label_range(data.ranges.get(output))
        for output, fitted in enumerate(fitted_outputs)
    ]
    has_output_axis = data.labels.shape != ()  # That is the shape of one row of y, and () for classes.
    if has_output_axis:
        return join_outputs(fitted_outputs, data.labels.names, settings.preprocessing.pool_sample)
    return cast(Process | Posterior, fitted_outputs[0].belief)
