import gc
import os
import re
import shlex
import shutil
import tempfile

import jax
import numpy as np
import pytest

from jaxlinreg._cli import main
from jaxlinreg._runtime import devices

os.environ["JAXLINREG_NO_CACHE"] = "1"
os.environ["MPLBACKEND"] = "Agg"
os.environ["SCIPY_ARRAY_API"] = "1"  # or scikit-learn skips one of its checks
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # idle BLAS threads spin, which starves the other workers


def pytest_addoption(parser):
    parser.addoption("--as-user", action="store_true", help="use XLA's default flags and one device")


def _share_compiled_programs(config):
    """Between modules and between workers, for one run of the suite."""
    if not hasattr(config, "workerinput"):
        os.environ["JAXLINREG_TEST_CACHE"] = folder = tempfile.mkdtemp()
        config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))
    jax.config.update("jax_compilation_cache_dir", os.environ["JAXLINREG_TEST_CACHE"])
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)


def pytest_configure(config):
    if not config.getoption("--as-user"):
        # The suite's time is nearly all compilation.
        flags = "--xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1"
        flags += " --xla_cpu_use_fusion_emitters=false" * (jax.__version_info__ < (0, 11))
        os.environ["XLA_FLAGS"] = f"{flags} {os.environ.get('XLA_FLAGS', '')}"
        jax.config.update("jax_num_cpu_devices", 4)
        jax.config.update("jax_include_full_tracebacks_in_locations", False)
        _share_compiled_programs(config)
        gc.set_threshold(200_000)
        devices._COMPILED[1:3] = [devices._COMPILED[0]] * 2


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


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    """Run the jaxlinreg command in a scratch folder. It returns the output and the messages, or checks the error."""
    monkeypatch.chdir(tmp_path)

    def run(line, error=None):
        status = main(shlex.split(line))
        output, messages = capsys.readouterr()
        assert status == (0 if error is None else 1), messages
        if error is not None:
            assert output == ""
            assert re.search(error, messages.splitlines()[-1]), messages
        return output, messages

    return run
