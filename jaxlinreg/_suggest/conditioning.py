"""Step 3 of `suggest` conditions the tuned models, and puts them together with the goal in an `Acquisition`.

The picks from a shortlist of a large pool, or from a search of a Space that cannot be listed, are usually made by
*quick* models. Those have a fixed floating-point type and may be approximate. Other picks, and all reported
predictions, come from *exact* models. Both kinds are conditioned from the same tuned models, the `Surrogates`.
"""

from .._fit.fitted_output import join_outputs, unconditioned_outputs
from .._fit.tuned_model import ModelSettings
from .acquisition import Acquisition
from .arguments import SuggestProblem
from .decisions import exact_settings, quick_settings
from .strategy import Strategy
from .surrogates import Surrogates


def build_acquisition(problem: SuggestProblem, strategy: Strategy, surrogates: Surrogates) -> Acquisition:
    """Return the acquisition to pick by. Its models are quick ones, unless there are no `quick_settings` for it."""
    settings = quick_settings(problem, strategy, surrogates.settings)
    if settings is None:
        return build_exact_acquisition(problem, strategy, surrogates)
    return _conditioned_acquisition(problem, strategy, surrogates, settings, has_exact_models=False)


def build_exact_acquisition(problem: SuggestProblem, strategy: Strategy, surrogates: Surrogates) -> Acquisition:
    """Return the acquisition with exact models."""
    return _conditioned_acquisition(
        problem, strategy, surrogates, exact_settings(surrogates.settings), has_exact_models=True
    )


def _conditioned_acquisition(
    problem: SuggestProblem, strategy: Strategy, surrogates: Surrogates, settings: ModelSettings, has_exact_models: bool
) -> Acquisition:
    """Condition and calibrate every model, all in one dtype, and return the acquisition that holds them.

    Each model is conditioned on a sample of its labelled rows, which is all of them unless they are too many to factor.
    Calibration scales a process's variances, or sets a classifier's temperature, to match its leave-one-out errors.
    `has_exact_models` says whether the settings are those of the exact models.
    """
    tuned_models = [*surrogates.output_models, *surrogates.violation_models.values()]
    if surrogates.failure_model is not None:
        tuned_models.append(surrogates.failure_model)
    fitted = [prior.conditioned_on_sample().calibrated() for prior in unconditioned_outputs(tuned_models, settings)]

    # The fitted models are in the order in which they were listed: those of the outputs, those of where `require=` is
    # violated, and that of where runs fail. `earlier_means` has what related data sets predict of each output, or None.
    fitted_outputs = tuple(fitted.pop(0).with_earlier_means(means) for means in surrogates.earlier_means)
    violation_models = {output: fitted.pop(0) for output in surrogates.violation_models}
    failure_model = fitted.pop(0) if fitted else None
    # If y is (n, t), the template is a `Separate` of the outputs, which the acquisition keeps for their names and its
    # `lead`: the output with the most left to learn at `pool_sample`, a sample of the encoded candidates.
    template = None
    y_is_table = bool(problem.labels.shape)  # That is the shape of one row of y: (t,) or ().
    if y_is_table:
        template = join_outputs(fitted_outputs, problem.labels.names, settings.preprocessing.pool_sample)

    # "spread" spreads the picks evenly while the labels say nothing, and sets aside any criterion that the caller gave.
    acquisition = Acquisition(
        strategy=strategy,
        goal=problem.goal,
        fitted_outputs=fitted_outputs,
        violation_models=violation_models,
        failure_model=failure_model,
        template=template,
        possible_incumbents=problem.x[surrogates.possible_incumbent_rows],
        callers_criterion=None if strategy.criterion == "spread" else problem.callers_criterion,
        callers_targets=problem.targets,
        sought_class=problem.sought_class,
        has_exact_models=has_exact_models,
    )
    if acquisition.callers_criterion is None:
        return acquisition
    # The caller's criterion may look at the belief and the rows. So the domain (the pool or the Space) makes the models
    # take runs as the caller writes them, and not encoded.
    return problem.domain.with_callers_inputs(acquisition)
