"""XLA settings for jobs that spend most of their time compiling."""

import os

import jax

QUICK_FLAGS = "--xla_backend_optimization_level=0"
if jax.__version_info__ < (0, 11):  # XLA aborts on a flag that it has dropped
    QUICK_FLAGS += " --xla_cpu_use_fusion_emitters=false"
_SMALL_JOB_CELLS = 2_000_000


def prefer_quick_compilation(n_rows: int, n_inputs: int) -> None:
    """Use the quick flags for a small job. This must come before JAX first computes anything."""
    if n_rows * max(n_inputs, 64) <= _SMALL_JOB_CELLS:
        os.environ.setdefault("XLA_FLAGS", QUICK_FLAGS)
