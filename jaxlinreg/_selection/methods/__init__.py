"""The greedy methods. Each finds the exact greedy picks for one family of criteria (acquisition functions).

| Criteria                             | Over weights   | Over a kernel                                   |
|--------------------------------------|----------------|-------------------------------------------------|
| any with a `score` of each row alone | `lazy_weights` | `lazy_process`; `dense_process` for small pools |
| `AOptimal`, `IOptimal`               | `trace`        | `dense_trace` for `IOptimal` on small pools     |
| `Thompson`                           | `thompson`     | `thompson`, for the built-in kernels            |
| `Coverage`                           | `coverage`     | `coverage`                                      |
| a plain function of the belief       | `rescoring`    | `rescoring`                                     |

A belief is *over weights* if it is a Gaussian over a basis's weights, and *over a kernel* if it is a Gaussian process.
Where no method serves a kernel, the belief is first turned into one over weights. The other modules are helpers:
`marginals` and `block` for the lazy and dense methods, and `trace_blocks` and `trace_weighting` for the trace methods.

The methods run their compiled steps through `pool.call`, `pool.call_optimised` and `pool.call_fully_optimised`. Each is
just fn(*arguments), with `axes` (the mesh axes that split the rows among devices) added if fn takes it. They differ
only in how hard the compiler optimises.
"""
