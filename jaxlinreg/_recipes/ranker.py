"""Rank any rows by a criterion, as it stands before the first pick, to find those that are worth an exact look."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._greedy.job import Job
from .._greedy.marginals import Marginals, Scorer, predicted_marginals, scorer_for
from .._greedy.picks import Rows
from .._greedy.request import as_job
from .._regression.beliefs import Belief, state_of
from .._regression.conditioning import condition
from .._regression.function_space import FunctionSpace
from .._regression.prediction import predict_mean
from .._regression.state import State
from .._runtime.chunks import map_rows
from .._runtime.devices import MODERATE_WORK, run
from .._runtime.inputs import as_array
from .._runtime.pytree import pytree, replace
from .._runtime.sources import Source
from .._runtime.types import Numbers
from .._survey.passes import over_rows
from ..criteria import Criterion
from ..criteria._core import looks_at_all_rows, prepared_for, rank_of
from ..criteria._limits import OtherBelief
from .sketch import Sketch


def _is_other(node: object) -> bool:
    return isinstance(node, OtherBelief)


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
            own = job.belief.belief
            job = replace(job, beliefs=(state_of(condition(own, pending, predict_mean(own, pending))),))

        def sketch_of(state: State) -> Sketch | None:
            has_sketch = seed is not None and isinstance(state, FunctionSpace) and state.n_outputs == 1
            return Sketch.of(state, sample, seed) if has_sketch else None  # type: ignore[arg-type]

        def sketched(node: Any) -> Any:
            is_ours = (
                _is_other(node) and node.state.model._component.input_schema == job.belief.model._component.input_schema
            )
            return replace(node, predictor=sketch_of(node.state)) if is_ours else node

        job = replace(job, criterion=jax.tree.map(sketched, job.criterion, is_leaf=_is_other))
        scorer = run(_first_scorer, (job, like), (), work=0 if job.pending is None else MODERATE_WORK)
        return cls(replace(job, criterion=None, pending=None), scorer, sketch_of(job.belief))

    def with_means(self, exact: bool) -> "Ranker":
        def is_sketch(node: object) -> bool:
            return isinstance(node, Sketch)

        return jax.tree.map(
            lambda node: replace(node, is_exact=exact) if is_sketch(node) else node, self, is_leaf=is_sketch
        )

    def among(self, x: np.ndarray, share_gone: float = 0.0) -> "Ranker":
        """With the criterion as these rows set it, once the best share of them by their means is gone."""
        if not looks_at_all_rows(self.scorer.criterion):
            return self
        n_gone = int(np.ceil(share_gone * len(x)))
        return replace(self, scorer=run(_among, (self, as_array(x, "pool")), (), work=MODERATE_WORK, n_gone=n_gone))

    def ranks(self, source: Source, mask: np.ndarray, cost: np.ndarray | None = None) -> Numbers:
        """They stay where the rows are."""
        return over_rows(_ranks, self, source, mask, *([] if cost is None else [cost]))[0]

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


def _among(ranker: Ranker, x: Array, *, n_gone: int) -> Scorer:
    marginals = ranker.marginals(x)
    rows = Rows.plain(len(x))
    scorer = ranker.scorer.among(marginals, rows, jnp.ones(len(x), bool), ())
    if n_gone == 0:
        return scorer
    by_mean = replace(marginals, variance=jnp.full_like(marginals.variance, marginals.variance.mean()))
    order = jnp.argsort(rank_of(scorer.criterion, scorer.candidates(by_mean, rows)))
    return ranker.scorer.among(marginals, rows, jnp.ones(len(x), bool).at[order[-n_gone:]].set(False), ())


def _ranks(ranker: Ranker, x: Array, mask: Array, cost: Array | None = None) -> tuple[Array, None]:
    scorer = ranker.scorer

    def at(chunk: Array, cost: Array | None) -> Array:
        marginals = ranker.marginals(chunk.reshape(len(chunk), -1))
        rows = replace(Rows.plain(len(chunk)), cost=None if cost is None else cost.astype(scorer.noise.dtype))
        return rank_of(scorer.criterion, scorer.candidates(marginals, rows))

    width = (ranker.job.belief.predictor(x.reshape(len(x), -1)) if ranker.sketch is None else ranker.sketch).width
    return map_rows(at, x, cost, width=width), None
