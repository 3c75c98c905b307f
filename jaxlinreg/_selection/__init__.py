"""Greedy batch selection: `score`, `select` and `propose`, and the machinery that they share.

Each pick is the best row of the whole pool (the candidates), given the labels, the pending rows (those whose labels
have not come yet) and the picks before it. The posterior covariance does not depend on labels, so a pick can be
*observed* before it has one: the variances fall, and the means stay. Scoring the whole pool again after every pick
would be slow, so most families of criteria (acquisition functions) have a *method* that finds the same picks with far
fewer passes over the pool.

The path from `select` to a method:

1. `request.py` checks the arguments and makes a `SelectionJob`, which carries the criterion's `Method` from
   `engine.method_for`. If the method needs a Gaussian over a basis's weights, and the belief has a kernel, `centers.py`
   converts the belief.
2. `select.py` wraps the candidates in one of the `pools/`. It runs steps 3 and 4 as one compiled function, or drives
   them from Python with a compiled function for each operation.
3. `engine.py` prepares the belief, checks the rows, calls `job.method.select` on a `PoolProblem`, and packs the result.
4. The method, in `methods/`, starts from the belief as `beliefs/` gives it. Most methods hand their steps to
   `loop.run_rounds`, which repeats those steps until there are enough picks.

`score` takes the same path, and ends in `job.method.scores`. `propose.py` has no pool, and ascends the method's
`Lookahead` by gradient steps. `job.py` defines these records and interfaces. `picks.py` keeps the picks, the budget
and the quotas, `ranking.py` compares scores, and `plan.py` has the sizes for each kind of processor.

Three words say whether a row can be picked, and each is narrower than the last. A row is *eligible* if the caller's
mask allows it, *free* if no pick or quota has used it up either, and *open* if its cost also fits the remaining budget.
A *rank* is not an ordinal, but a real number that sorts as the scores do. A variable `rows` is often a `RowAttributes`:
the rows' indices, costs, noise scales and groups, without their inputs.
"""
