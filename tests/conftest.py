import collections
import contextlib
import functools
import gc
import os
import re
import shlex
from pathlib import Path

import jax
import numpy as np
import pytest
import zarr

from jaxlinreg._cli import main
from jaxlinreg._runtime import devices

os.environ["JAXLINREG_NO_CACHE"] = "1"
os.environ["MPLBACKEND"] = "Agg"
os.environ["SCIPY_ARRAY_API"] = "1"  # or scikit-learn skips one of its checks
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # idle BLAS threads spin, which starves the other workers


def pytest_addoption(parser):
    parser.addoption("--as-user", action="store_true", help="use XLA's default flags and one device")


def _take_one_core(config):
    """A worker's idle threads spin, which would slow the others."""
    if hasattr(config, "workerinput") and hasattr(os, "sched_setaffinity"):
        cores = sorted(os.sched_getaffinity(0))
        if len(cores) == config.workerinput["workercount"]:
            os.sched_setaffinity(0, {cores[int(config.workerinput["workerid"].removeprefix("gw")) % len(cores)]})


def _compiled(plain, optimised, call, *arguments):
    """Only the few programs that many tests call many times repay any optimising."""
    is_shared = call.program.__module__.startswith(
        ("jaxlinreg._fit", "jaxlinreg._suggest", "jaxlinreg._inference.process.on_host")
    )
    return (optimised if is_shared else plain)(call, *arguments)


def pytest_configure(config):
    _take_one_core(config)
    if not config.getoption("--as-user"):
        # The suite's time is nearly all compilation.
        flags = "--xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1"
        flags += " --xla_cpu_use_fusion_emitters=false" * (jax.__version_info__ < (0, 11))
        os.environ["XLA_FLAGS"] = f"{flags} {os.environ.get('XLA_FLAGS', '')}"
        jax.config.update("jax_num_cpu_devices", 4)
        jax.config.update("jax_include_full_tracebacks_in_locations", False)
        gc.set_threshold(200_000)
        devices._LAUNCHERS[1:3] = [functools.partial(_compiled, *devices._LAUNCHERS[:2])] * 2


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
def noisy_data(dtype, rng):
    """Inputs, labels and noise scales."""
    parts = rng.normal(size=(20, 3)), rng.normal(size=20), rng.uniform(0.2, 5, 20)
    return tuple(part.astype(dtype) for part in parts)


@pytest.fixture
def saved_as(tmp_path):
    """A function that writes an array to disk as "npy", "zarr" or "hdf5", and returns it opened from there."""
    with contextlib.ExitStack() as files:

        def save_and_open(form, array):
            path = tmp_path / f"rows.{form}"
            if form == "hdf5":
                file = files.enter_context(pytest.importorskip("h5py").File(path, "w"))
                return file.create_dataset("rows", data=array)
            if form == "zarr":
                return zarr.create_array(path, data=array)
            np.save(path, array)
            return np.load(path, mmap_mode="r")

        yield save_and_open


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
    """Modules share them, until they near Linux's limit on a process's memory maps."""
    yield
    maps = Path("/proc/self/maps")
    if not maps.exists() or maps.read_bytes().count(b"\n") > 35_000:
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


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Optuna's own cases come in large grids, so the quick set has only every fifth of each."""
    seen = collections.Counter()
    for item in items:
        seen[item.originalname] += 1
        if "TestOptunasOwnCases" in item.nodeid and seen[item.originalname] % 5 != 1:
            item.add_marker(pytest.mark.slow)
