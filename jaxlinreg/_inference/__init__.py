"""Bayesian inference: the model, the beliefs, and the functions that condition them and predict from them.

A *belief* is a distribution over functions: a `Model` before any label, and after some a `Posterior` (for a basis) or a
`Process` (for a kernel). A `Separate` holds one belief for each of several outputs. The public functions, such as
`condition` and `predict`, are called *verbs*. A verb takes the belief's *view* from `beliefs.view_of`, and leaves the
mathematics to it: `weights/` has the weight-space view, and `process/` the function-space view (Rasmussen and Williams,
2006, sections 2.1 and 2.2).
"""
