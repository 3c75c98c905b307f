"""The function-space view: Gaussian process regression with a kernel (Rasmussen and Williams, 2006, section 2.2).

`process.py` has the belief, and `function_space.py` its view. The algebra is in `posterior_kernel.py`. `on_host.py` and
`iterative.py` are two more ways to condition, which `fit` and `suggest` use.
"""
