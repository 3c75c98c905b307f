"""Timing, rows of a table, and the folder of real data."""

import concurrent.futures
import contextlib
import dataclasses
import importlib
import math
import multiprocessing
import threading
import time
from pathlib import Path
from unittest import mock

import jax

from jaxlinreg._runtime import devices
from jaxlinreg._runtime.processor import Processor, tracing_for

# Set by --data. docs/benchmarks.md says where each file comes from.
data_folder = None
# Set by --seeds, for the sweeps.
seeds = [0, 1, 2]


class Unavailable(Exception):
    """A peer or a workload is not on this machine."""


def data_file(name):
    if data_folder is None or not (path := Path(data_folder) / name).exists():
        raise Unavailable(f"it needs {name}, in the folder that --data names")
    return path


def peer(module, package):
    try:
        return importlib.import_module(module)
    except ImportError:
        raise Unavailable(f"it needs `pip install {package}`") from None


def timed(fn, repeats=3):
    """The least time of several calls, and the result."""
    seconds = math.inf
    for _ in range(repeats):
        start = time.perf_counter()
        result = jax.block_until_ready(fn())
        seconds = min(seconds, time.perf_counter() - start)
    return seconds, result


@dataclasses.dataclass
class Run:
    seconds: float
    compile_seconds: float
    scratch_gb: float
    result: object


def first_call(fn):
    """One call, with the time that JAX spent tracing, lowering and compiling set apart."""
    spans = []

    def listen(name, start, end, **_):
        if name.startswith("/jax/core/compile/"):
            spans.append((start, end))

    jax.monitoring.register_event_time_span_listener(listen)
    seconds, result = timed(fn, 1)
    jax.monitoring.unregister_event_time_span_listener(listen)
    # Tracing is nested, so spans overlap.
    compiling = reached = 0
    for start, end in sorted(spans):
        compiling += max(end - max(start, reached), 0)
        reached = max(reached, end)
    return Run(seconds - compiling, compiling, 0, result)


@contextlib.contextmanager
def memory_watched():
    """A list that gains this process's anonymous memory, in bytes, every few milliseconds."""
    process = peer("psutil", "psutil").Process()
    sizes = []
    done = threading.Event()

    def watch():
        while not (sizes and done.wait(0.005)):
            memory = process.memory_info()
            sizes.append(memory.rss - getattr(memory, "shared", 0))

    (watcher := threading.Thread(target=watch, daemon=True)).start()
    yield sizes
    done.set()
    watcher.join()


@contextlib.contextmanager
def launches():
    """A list that gains the arguments of each program that the library launches, under the accelerator's plan."""
    calls = []
    *for_a_cpu, compiled = devices._LAUNCHERS

    def noted(*arguments):
        calls.append(arguments)
        return compiled(*arguments)

    with mock.patch.object(devices, "_LAUNCHERS", [*for_a_cpu, noted]), tracing_for(Processor.ACCELERATOR):
        yield calls


def compile_for(fn, *args):
    """The compile time, tracing included; the program; and the gigabytes of its temporaries."""
    seconds, program = timed(lambda: jax.jit(fn).lower(*args).compile(), 1)
    return seconds, program, program.memory_analysis().temp_size_in_bytes / 1e9


def run(fn, *args, repeats=3):
    args = jax.device_put(args)
    compile_seconds, program, scratch = compile_for(fn, *args)
    seconds, result = timed(lambda: program(*args), repeats)
    return Run(seconds, compile_seconds, scratch, result)


@dataclasses.dataclass
class Row:
    """`value` is what the target bounds, and `form` how both are written."""

    workload: str
    run: Run | None
    against: str
    value: float
    form: str
    at_least: float = -math.inf
    at_most: float = math.inf

    def line(self, judged):
        target = ""
        for sign, bound in (("≥", self.at_least), ("≤", self.at_most)):
            if judged and math.isfinite(bound):
                target = f"{sign} {bound:.4g}, {'met' if self.at_least <= self.value <= self.at_most else '**missed**'}"
        times = (
            [f"{self.run.seconds:.3g} s", f"{self.run.compile_seconds:.1f} s" * (self.run.compile_seconds > 0)]
            if self.run
            else ["", ""]
        )
        return f"| {' | '.join([self.workload, *times, self.against, self.form.format(self.value), target])} |"


def compiled(fn, repeats=2):
    """The least time of later calls, and what the first spent on compiling. With no repeats, the rest of the first."""
    run = first_call(fn)
    run.seconds = timed(fn, repeats)[0] if repeats else run.seconds
    return run


def slow_down(workload, ours, name, seconds, at_most=math.inf):
    ratio = ours.seconds / seconds
    return Row(workload, ours, f"{name} {seconds:.3g} s", ratio, "{:.2f} times as long", at_most=at_most)


def speed_up(workload, ours, name, seconds, at_least=-math.inf):
    return Row(workload, ours, f"{name} {seconds:.3g} s", seconds / ours.seconds, "{:.1f}× as fast", at_least)


def in_new_process(fn, argument):
    # A spawned process would report this one's peak of memory as its own.
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as worker:
        return worker.submit(fn, argument).result()
