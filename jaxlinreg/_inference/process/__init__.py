"""The function-space view: Gaussian process regression with a kernel (Rasmussen and Williams, 2006, section 2.2).

`process.py` has the posterior, `function_space.py` the operations on it, and `posterior_kernel.py` the algebra. `fit`
and `suggest` also condition in two other ways: by LAPACK (`on_host.py`) and by conjugate gradients (`iterative.py`).
"""
