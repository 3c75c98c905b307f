"""A `Ranker` ranks any rows by a criterion as it stands before the first pick, to find those worth a closer look.

A row's *rank* is not an ordinal. It is what `Criterion.rank` gives: a real number in the same order as the row's
score / cost, so higher is better. *Pending* rows are runs whose labels have not come yet. A criterion's *details* are
whatever its `describe` computes for each row. *Encoded* rows are numbers, with an integer for each categorical level.

The functions whose names end in `_program` are compiled, and are defined at module level since programs are cached
by function. The `work` of `run_program` changes no result: 0 compiles fastest, and `MODERATE_WORK` optimises a little.
"""

from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..._arrays.chunks import map_rows
from ..._arrays.inputs import as_array
from ..._arrays.sources import Source
from ..._inference.beliefs import Belief, SingleBelief, view_of
from ..._inference.conditioning import condition
from ..._inference.prediction import predict_mean
from ..._inference.predictor import Predictor
from ..._inference.process.on_host import means_on_host, variances_on_host, with_pending_rows
from ..._inference.process.process import Process
from ..._inference.view import BeliefView
from ..._preprocessing.passes import run_over_pool
from ..._runtime.devices import MODERATE_WORK, run_program
from ..._runtime.pytree import pytree, replace
from ..._runtime.types import Numbers
from ..._selection.job import SelectionJob
from ..._selection.methods.marginals import Marginals, Scorer, details_at, predicted_marginals, scorer_for
from ..._selection.picks import RowAttributes
from ..._selection.request import as_job
from ...criteria import Criterion
from ...criteria._core import looks_at_all_rows, prepared_for, rank_of, score_of
from ...criteria._limits import ConsultedBelief
from .sketch import Sketch


@pytree
class Ranker:
    """A belief and a criterion, ready to rank rows.

    Attributes:
        job: the arguments of `select` in validated form. Its belief has observed the pending rows. Its `criterion` and
            `pending` are None, since the scorer holds the up-to-date criterion, and the pending rows have been counted.
        scorer: the criterion, which has seen the pending rows as earlier picks.
        sketch: a cheap stand-in that predicts in the belief's place, or None.
    """

    job: SelectionJob
    scorer: Scorer
    sketch: Sketch | None

    @classmethod
    def of(
        cls,
        belief: Belief,
        criterion: Criterion,
        pending: np.ndarray,
        sample: np.ndarray,
        sketch_seed: int | None = None,
    ) -> "Ranker":
        """Return a ranker of encoded rows like those of the sample.

        With a `sketch_seed`, each Gaussian process of one output is replaced by a sketch that is fitted at the sample.
        That includes those inside the criterion, such as a constraint's, if they take the same inputs.
        """
        example = as_array(sample[:1], "pool")
        job = as_job(belief, example, criterion, pending)
        if len(pending):
            job = replace(job, views=(view_of(_observe_pending(job.view.belief, pending)),))
        # A model's `_component` is its kernel or its basis. Beliefs with equal schemas take the same inputs.
        input_schema = job.view.model._component.input_schema

        def sketch_of(view: BeliefView) -> Sketch | None:
            if sketch_seed is None or not isinstance(view.belief, Process) or view.n_outputs > 1:
                return None
            return Sketch.of(view.belief, sample, sketch_seed)

        def with_sketch(node: Any) -> Any:
            # A `ConsultedBelief` is a further belief that the criterion holds, such as a constraint's.
            if isinstance(node, ConsultedBelief) and node.view.model._component.input_schema == input_schema:
                return replace(node, predictor=sketch_of(node.view))
            return node

        sketched = jax.tree.map(with_sketch, job.criterion, is_leaf=lambda node: isinstance(node, ConsultedBelief))
        job = replace(job, criterion=sketched)
        # With no pending rows, the program has next to nothing to compute.
        work = 0 if job.pending is None else MODERATE_WORK
        scorer = run_program(_first_scorer_program, (job, example), (), work=work)
        return cls(replace(job, criterion=None, pending=None), scorer, sketch_of(job.view))

    def with_exact_means(self) -> "Ranker":
        """Return the ranker with every sketch giving its process's exact mean. The deviations stay rough."""

        def is_sketch(node: object) -> bool:
            return isinstance(node, Sketch)

        return jax.tree.map(lambda node: node.with_exact_mean() if is_sketch(node) else node, self, is_leaf=is_sketch)

    def adapted_to(self, x: np.ndarray, share_gone: float = 0.0) -> "Ranker":
        """Return a ranker whose criterion has seen these rows as a stand-in for all the candidates.

        That matters only to a criterion that looks at all the candidates, for example to set its value to beat. The
        best fraction `share_gone` of the rows, by their means, count as already picked.
        """
        if not looks_at_all_rows(self.scorer.criterion):
            return self
        n_gone = int(np.ceil(share_gone * len(x)))
        rows = as_array(x, "pool")
        if self.sketch is None:
            moments, work = None, MODERATE_WORK
        else:
            # Computing the exact means and variances on the host is quicker than compiling the sketch's predictions.
            process = cast(Process, self.job.view.belief)
            moments = np.array([means_on_host(process, x), variances_on_host(process, x)], self.scorer.noise.dtype)
            work = 0
        scorer = run_program(_adapted_scorer_program, (self, rows, moments), (), work=work, n_gone=n_gone)
        return replace(self, scorer=scorer)

    def ranks(self, source: Source, mask: np.ndarray, cost: np.ndarray | None = None) -> Numbers:
        """Return the rank of every row of a pool. If the pool is on a device, the ranks stay there.

        `mask`, (n,), marks the rows whose ranks are wanted. The other rows get meaningless ranks, and not −∞, so the
        caller must leave them out. `cost`, (n,), is each row's cost.
        """
        per_row = [] if cost is None else [cost]
        ranks, _ = run_over_pool(_ranks_program, self, source, mask, *per_row)
        return ranks

    def ranks_and_scores(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the ranks and the scores of a few encoded rows, on the host."""
        arguments = self, as_array(x, "pool")
        return jax.device_get(run_program(_ranks_and_scores_program, arguments, (), work=MODERATE_WORK))

    def predictor(self, x: Array) -> Predictor:
        """Return what predicts at rows like these, inside a program: the sketch, or else the belief."""
        return self.job.view.predictor(x) if self.sketch is None else cast(Predictor, self.sketch)

    def marginals(self, x: Array) -> Marginals:
        """Return the rows' means and variances, and the criterion's details of them, inside a program."""
        return predicted_marginals(replace(self.job, criterion=self.scorer.criterion), self.predictor(x), x)


def _observe_pending(belief: SingleBelief, pending: np.ndarray) -> SingleBelief:
    """Return the belief as if the pending rows had got their predicted labels."""
    if isinstance(belief, Process):
        return with_pending_rows(belief, pending)
    return cast(SingleBelief, condition(belief, pending, predict_mean(belief, pending)))


def _first_scorer_program(job: SelectionJob, example: Array) -> Scorer:
    """Prepare the job's criterion for rows like the example, and show it the pending rows."""
    predictor = job.view.predictor(example)
    criterion = prepared_for(job.criterion, job.view.belief, job.cast_inputs(example, predictor.noise.dtype))
    job = replace(job, criterion=criterion)
    # The level is a constant that the scorer's centred means leave out. Here they leave out nothing.
    level = jnp.zeros_like(predictor.noise)
    return scorer_for(job, level, predictor.noise, lambda x: predicted_marginals(job, predictor, x))


def _adapted_scorer_program(ranker: Ranker, x: Array, moments: Array | None, *, n_gone: int) -> Scorer:
    """Do the work of `Ranker.adapted_to`. `moments` holds the rows' means and variances, (2, n), if they are known.

    The `n_gone` rows with the best means count as already picked.
    """
    scorer = ranker.scorer
    if moments is None:
        marginals = ranker.marginals(x)
    else:
        details = details_at(replace(ranker.job, criterion=scorer.criterion), x, moments.dtype)
        means, variances = moments
        marginals = Marginals(means, variances, details)
    rows = RowAttributes.plain(len(x))
    # The open rows are those that could still be picked.
    is_open = jnp.ones(len(x), bool)
    # `among` updates the criterion from all the open rows. They are on one device, so there are no `axes`.
    if n_gone:
        # With one variance for all the rows, the criterion ranks them by their means.
        first_scorer = scorer.among(marginals, rows, is_open, axes=())
        by_mean = replace(marginals, variance=jnp.full_like(marginals.variance, marginals.variance.mean()))
        ranks = rank_of(first_scorer.criterion, first_scorer.candidates(by_mean, rows))
        is_open = ranks <= jnp.sort(ranks)[-n_gone - 1]
    return scorer.among(marginals, rows, is_open, axes=())


def _ranks_and_scores_program(ranker: Ranker, x: Array) -> tuple[Array, Array]:
    """Do the work of `Ranker.ranks_and_scores`."""
    scorer = ranker.scorer
    candidates = scorer.candidates(ranker.marginals(x), RowAttributes.plain(len(x)))
    return rank_of(scorer.criterion, candidates), score_of(scorer.criterion, candidates)


def _ranks_program(ranker: Ranker, x: Array, mask: Array, cost: Array | None = None) -> tuple[Array, None]:
    """Rank one block of a pool, a chunk at a time, in the form that `run_over_pool` asks for.

    That form has a `mask`, which is not needed here, and returns a summary of the block, which is None here.
    """
    scorer = ranker.scorer

    def at_chunk(chunk: Array, cost: Array | None) -> Array:
        marginals = ranker.marginals(chunk.reshape(len(chunk), -1))
        rows = replace(RowAttributes.plain(len(chunk)), cost=None if cost is None else cost.astype(scorer.noise.dtype))
        return rank_of(scorer.criterion, scorer.candidates(marginals, rows))

    return map_rows(at_chunk, x, cost, row_size=ranker.predictor(x.reshape(len(x), -1)).row_size), None
