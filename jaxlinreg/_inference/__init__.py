"""Bayesian inference: the model, the beliefs, and the functions that condition them and predict from them.

A *belief* is a distribution over functions: the prior is a `Model`, and the posterior is a `Posterior` (for a basis)
or a `Process` (for a kernel). A `Separate` holds one belief for each of several outputs. The public functions, such as
`condition` and `predict`, are called *verbs*. A verb gets the belief's *view*, an adapter with one interface for all
kinds of belief, from `beliefs.view_of`. The view does the mathematics: `weights/` has the weight-space view, and
`process/` the function-space view (Rasmussen and Williams, 2006, sections 2.1 and 2.2).
"""
