"""`suggest` goes from the past runs to the next ones, in the six steps of "How suggest picks" in docs/methods.md."""

from collections.abc import Iterable

from jax import Array

from .._arrays.inputs import is_traced
from .._fit.labels import Bounds, BoundsByOutput
from .._inference.model import Model
from .._runtime.progress import showing_progress
from .._runtime.types import ArrayLike, Table
from .._spaces.space import Space
from ..criteria._core import CriterionLike
from .arguments import AimOptions, ModelOptions, PoolOptions, read_suggest_arguments
from .conditioning import build_acquisition
from .decisions import choose_settings, choose_strategy
from .earlier import Earlier
from .goal import Aim
from .suggestion import Suggestion, report_picks
from .surrogates import tune_surrogates


def suggest(
    x: Table,
    y: Table,
    among: Table | Space,
    k: int,
    *,
    aim: Aim | CriterionLike = "learn",
    require: BoundsByOutput | None = None,
    pending: Table | None = None,
    mask: ArrayLike | None = None,
    cost: ArrayLike | None = None,
    budget: ArrayLike | None = None,
    groups: ArrayLike | None = None,
    per_group: int | None = None,
    categorical: Iterable[int | str] | None = None,
    key: Array | None = None,
    model: str | Model = "smooth",
    learn_by: str | None = None,
    replace: bool = False,
    sharpen: bool | None = None,
    additive: Iterable[int | str] | None = None,
    noise: Table | None = None,
    missing: str = "refuse",
    earlier: Earlier = (),
    targets: Table | None = None,
    label_range: BoundsByOutput | Bounds | None = None,
) -> Suggestion:
    """Choose the next k runs from the past ones, as one round of active learning or Bayesian optimisation.

    It chooses the model, the labels' scale and the criterion (acquisition function), and keeps no state. This is a
    recipe, which may improve between releases, and may pick among a sample of a large pool. It runs on the host, and
    not under jit. A long call shows its progress on a terminal.

    Args:
        x: the past runs' inputs, (n, d) or (n,), or a table such as a data frame. They may be empty.
        y: their labels, (n,) or (n, t), or a table with a column for each output. NaN or infinity is a failed run.
        among: a pool (candidate set) with x's columns, (rows, d), in memory or on disk, or a Space.
        k: the number of runs to pick. With a budget, it is the most that are picked.
        aim: "learn", "maximize", "minimize", a number to hit, or a dict of those by output. A single aim applies to
            every output that `require` does not name. "classify" learns class labels, as "learn" does with text. The
            name of a class seeks rows of that class. It may also be any criterion that `select` takes, which then sees
            the labels in their own units.
        require: constraints on the labels, as {output: (low, high)}, with None for an open side.
        pending: runs whose labels have not come yet.
        mask: True where a row of the pool may be picked, (rows,).
        cost: what each row of the pool costs, (rows,). Rows are then ranked by score / cost.
        budget: the most to spend, a scalar.
        groups: the group of each row of the pool, (rows,).
        per_group: the most picks from any one group.
        categorical: positions or names of the pool's columns whose numbers are codes for levels.
        key: a JAX random key. The same arguments give the same result.
        model: "smooth" for the default Gaussian process, "linear", "interactions" or "quadratic" for a polynomial, or a
            Model of your own. Only the default warps the labels.
        learn_by: "i-optimal", "variance", "d-optimal", "a-optimal" or "coverage" sets the criterion for aim="learn". A
            pool is then used whole, with no shortlist.
        replace: whether a run may be made again. Otherwise a copy of a past, pending or picked run is picked only
            when no other row is left.
        sharpen: whether an optimisation models the logarithm of each label's shortfall from the best, or the labels as
            they are. By default the evidence (marginal likelihood) decides.
        additive: positions or names of columns that add to the label and interact with nothing.
        noise: each label's known standard deviation, in y's shape and units. The model may add more of its own.
        missing: "refuse", or "fill" to accept NaN in the inputs and in a pool.
        earlier: a pair (x, y) for each of up to 32 other tasks with the same inputs. Their labels may be on any scale.
        targets: the inputs that the model will be used on, where they differ from the pool. The picks then lower the
            variance at those inputs.
        label_range: (low, high) for the labels that are possible, or a dict of those by output. Predictions, intervals,
            the gain and the belief's means stay within it.

    >>> pool = [0.0, 1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0, 8.0]
    >>> jlr.suggest([0.0, 2.0, 4.0, 6.0, 8.0], [0.1, 4.0, 6.1, 5.9, 4.0], pool, 1, aim="maximize").x
    [5.0]
    """
    if is_traced((x, y, among, pending, mask, cost, budget, noise, key)):
        raise TypeError(
            "suggest chooses a model from the data's values, so it cannot be traced. Under jit, use select."
        )
    aim_options = AimOptions(aim, require, label_range, targets, learn_by)
    pool_options = PoolOptions(mask, cost, budget, groups, per_group, categorical, replace)
    model_options = ModelOptions(model, sharpen, additive, noise, missing, earlier)
    with showing_progress():
        # 1. Read the data, and decide the strategy.
        problem = read_suggest_arguments(x, y, among, k, pending, key, aim_options, pool_options, model_options)
        strategy = choose_strategy(problem)
        # 2. Fit a model to each output.
        settings = choose_settings(problem, strategy)
        surrogates = tune_surrogates(problem, strategy, settings)
        # 3. Build the acquisition function on the conditioned models.
        acquisition = build_acquisition(problem, strategy, surrogates)
        # 4 and 5. Screen the candidates down to a shortlist, and select from it. A large batch repeats these two.
        picked = problem.domain.pick(acquisition, problem.pending)
        # 6. Report. The predictions are worked out only when they are read.
        return report_picks(problem, surrogates, acquisition, picked)
