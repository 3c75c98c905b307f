import os

import jax
import numpy as np
import pytest

os.environ["MPLBACKEND"] = "Agg"
os.environ["SCIPY_ARRAY_API"] = "1"  # or scikit-learn skips one of its checks
# The suite's time is nearly all compilation.
os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0 " + os.environ.get("XLA_FLAGS", "")
jax.config.update("jax_num_cpu_devices", 4)


@pytest.fixture(params=["float32", "float64"])
def dtype(request):
    """Run a test as each kind of user would: float32 with JAX's defaults, and float64 with x64 on."""
    with jax.enable_x64(request.param == "float64"):
        yield np.dtype(request.param)


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def compilations():
    """A list that grows by one whenever XLA compiles something."""
    events = []

    def listen(name, _, **__):
        if name.endswith("backend_compile_duration"):
            events.append(name)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield events
    jax.monitoring.unregister_event_duration_listener(listen)


@pytest.fixture(autouse=True, scope="module")
def _release_compiled_programs():
    yield
    jax.clear_caches()
