"""The greedy methods. Each finds the exact greedy picks for one family of criteria (acquisition functions).

| Criteria                             | Over weights   | Over a kernel                                   |
|--------------------------------------|----------------|-------------------------------------------------|
| any with a `score` of each row alone | `lazy_weights` | `lazy_process`; `dense_process` for small pools |
| `AOptimal`, `IOptimal`               | `trace`        | `dense_trace` for `IOptimal` on small pools     |
| `Thompson`                           | `thompson`     |                                                 |
| `Coverage`                           | `coverage`     | `coverage`                                      |
| a plain function of the belief       | `rescoring`    | `rescoring`                                     |

Where no method serves a kernel, the belief is first turned into one over weights. The other modules are parts:
`marginals` and `block` of the lazy and dense methods, and `trace_blocks` and `trace_weighting` of `trace`.
"""
