"""Rank any rows by a criterion, as it stands before the first pick, to find those that are worth an exact look."""

from collections.abc import Callable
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
from ..._inference.process.on_host import means_on_host, variances_on_host, with_pending_rows
from ..._inference.process.process import Process
from ..._inference.view import BeliefView
from ..._preprocessing.passes import over_rows
from ..._runtime.devices import MODERATE_WORK, run_program
from ..._runtime.pytree import pytree, replace
from ..._runtime.types import Numbers
from ..._selection.job import Job
from ..._selection.methods.marginals import Marginals, Scorer, details_at, predicted_marginals, scorer_for
from ..._selection.picks import RowAttributes
from ..._selection.request import as_job
from ...criteria import Criterion
from ...criteria._core import looks_at_all_rows, prepared_for, rank_of, score_of
from ...criteria._limits import OtherBelief
from .sketch import Sketch


def _is_other(node: object) -> bool:
    return isinstance(node, OtherBelief)


def _expecting(belief: SingleBelief, pending: np.ndarray) -> SingleBelief:
    """Returns the belief as if the pending rows had got their predicted labels."""
    if isinstance(belief, Process):
        return with_pending_rows(belief, pending)
    return cast(SingleBelief, condition(belief, pending, predict_mean(belief, pending)))


@pytree
class Ranker:
    """The job's belief has observed the pending rows. With a `sketch`, that stands in for it."""

    job: Job
    scorer: Scorer
    sketch: Sketch | None

    @classmethod
    def of(
        cls, belief: Belief, criterion: Criterion, pending: np.ndarray, sample: np.ndarray, seed: int | None = None
    ) -> "Ranker":
        """With a seed, every process is sketched at the sample."""
        like = as_array(sample[:1], "pool")
        job = as_job(belief, like, criterion, pending)
        if len(pending):
            job = replace(job, beliefs=(view_of(_expecting(job.belief.belief, pending)),))

        def sketch_of(state: BeliefView) -> Sketch | None:
            if seed is None or not isinstance(state.belief, Process) or state.n_outputs > 1:
                return None
            return Sketch.of(state.belief, sample, seed)

        def sketched(node: Any) -> Any:
            is_ours = (
                _is_other(node) and node.state.model._component.input_schema == job.belief.model._component.input_schema
            )
            return replace(node, predictor=sketch_of(node.state)) if is_ours else node

        job = replace(job, criterion=jax.tree.map(sketched, job.criterion, is_leaf=_is_other))
        scorer = run_program(_first_scorer, (job, like), (), work=0 if job.pending is None else MODERATE_WORK)
        return cls(replace(job, criterion=None, pending=None), scorer, sketch_of(job.belief))

    def with_exact_means(self) -> "Ranker":
        return self._with_sketches(lambda sketch: replace(sketch, mean=sketch.exact))

    def _with_sketches(self, change: Callable[[Sketch], Sketch]) -> "Ranker":
        def is_sketch(node: object) -> bool:
            return isinstance(node, Sketch)

        return jax.tree.map(lambda node: change(node) if is_sketch(node) else node, self, is_leaf=is_sketch)

    def among(self, x: np.ndarray, share_gone: float = 0.0) -> "Ranker":
        """With the criterion as these rows set it, once the best share of them by their means is gone."""
        if not looks_at_all_rows(self.scorer.criterion):
            return self
        n_gone = int(np.ceil(share_gone * len(x)))
        rows, moments, work = as_array(x, "pool"), None, MODERATE_WORK
        if self.sketch is not None:  # the exact moments cost less than a program for the sketch's
            process = cast(Process, self.job.belief.belief)
            moments, work = (
                np.array([means_on_host(process, x), variances_on_host(process, x)], self.scorer.noise.dtype),
                0,
            )
        return replace(self, scorer=run_program(_among, (self, rows, moments), (), work=work, n_gone=n_gone))

    def ranks(self, source: Source, mask: np.ndarray, cost: np.ndarray | None = None) -> Numbers:
        """They stay where the rows are."""
        return over_rows(_ranks, self, source, mask, *([] if cost is None else [cost]))[0]

    def ranks_and_scores(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns those of a few encoded rows."""
        return jax.device_get(run_program(_ranks_and_scores, (self, as_array(x, "pool")), (), work=MODERATE_WORK))

    def marginals(self, x: Array) -> Marginals:
        job = replace(self.job, criterion=self.scorer.criterion)
        return predicted_marginals(job, self.job.belief.predictor(x) if self.sketch is None else self.sketch, x)  # type: ignore[arg-type]


def _first_scorer(job: Job, like: Array) -> Scorer:
    predictor = job.belief.predictor(like)
    criterion = prepared_for(job.criterion, job.belief.belief, job.cast_inputs(like, predictor.noise.dtype))
    job = replace(job, criterion=criterion)
    return scorer_for(
        job, jnp.zeros_like(predictor.noise), predictor.noise, lambda x: predicted_marginals(job, predictor, x)
    )


def _among(ranker: Ranker, x: Array, moments: Array | None, *, n_gone: int) -> Scorer:
    scorer = ranker.scorer
    if moments is None:
        marginals = ranker.marginals(x)
    else:
        details = details_at(replace(ranker.job, criterion=scorer.criterion), x, moments.dtype)
        marginals = Marginals(moments[0], moments[1], details)
    rows = RowAttributes.plain(len(x))
    is_open = jnp.ones(len(x), bool)
    if n_gone:
        first = scorer.among(marginals, rows, is_open, ())
        by_mean = replace(marginals, variance=jnp.full_like(marginals.variance, marginals.variance.mean()))
        ranks = rank_of(first.criterion, first.candidates(by_mean, rows))
        is_open = ranks <= jnp.sort(ranks)[-n_gone - 1]
    return scorer.among(marginals, rows, is_open, ())


def _ranks_and_scores(ranker: Ranker, x: Array) -> tuple[Array, Array]:
    scorer = ranker.scorer
    candidates = scorer.candidates(ranker.marginals(x), RowAttributes.plain(len(x)))
    return rank_of(scorer.criterion, candidates), score_of(scorer.criterion, candidates)


def _ranks(ranker: Ranker, x: Array, mask: Array, cost: Array | None = None) -> tuple[Array, None]:
    scorer = ranker.scorer

    def at(chunk: Array, cost: Array | None) -> Array:
        marginals = ranker.marginals(chunk.reshape(len(chunk), -1))
        rows = replace(RowAttributes.plain(len(chunk)), cost=None if cost is None else cost.astype(scorer.noise.dtype))
        return rank_of(scorer.criterion, scorer.candidates(marginals, rows))

    row_size = (ranker.job.belief.predictor(x.reshape(len(x), -1)) if ranker.sketch is None else ranker.sketch).row_size
    return map_rows(at, x, cost, row_size=row_size), None
