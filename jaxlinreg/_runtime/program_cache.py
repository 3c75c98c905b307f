"""Keep a bounded number of compiled programs for later calls, and drop those that were used least recently.

A *program* is a function that `devices.run_program` compiles. JAX keeps a compilation for as long as its jitted
function lives. So each program has a jitted function of its own for each set of shapes, and dropping its entry here
frees that memory.
"""

import collections
import contextlib
import contextvars
import dataclasses
import threading
from collections.abc import Callable, Hashable, Iterator
from typing import Any

from .usercode import Watch

# A program takes a few megabytes. Fitting a model and choosing one batch uses a few dozen at most.
MAX_PROGRAMS = 512
# A user's function that is written inside a loop is a new object in every iteration, and its programs are never used
# again. Such programs have a maximum of their own, so that they do not push the others out.
MAX_PROGRAMS_WITH_USER_CODE = 128


@dataclasses.dataclass
class CachedProgram:
    """What is kept of one program for one set of shapes.

    Attributes:
        watch: a record of the calls that the program made to user-supplied functions when it was traced. It can tell
            whether a value that those functions capture has changed since, which makes the program stale.
        jitted: its jitted function for each level of compiler optimisation (the *effort*) that has been asked for.
    """

    watch: Watch = dataclasses.field(default_factory=Watch)
    jitted: dict[int, Callable[..., Any]] = dataclasses.field(default_factory=dict)


# The most recently used entry comes last.
_entries: collections.OrderedDict[Hashable, CachedProgram] = collections.OrderedDict()
_lock = threading.RLock()
_checked_keys: contextvars.ContextVar[set[Hashable] | None] = contextvars.ContextVar("checked_keys", default=None)


@contextlib.contextmanager
def checking_once() -> Iterator[None]:
    """Check each program's user-supplied functions only at its first call within this block.

    It is for a loop inside the library, during which the caller cannot change a value that they capture.
    """
    token = _checked_keys.set(set())
    try:
        yield
    finally:
        _checked_keys.reset(token)


def cached_program(key: Hashable) -> CachedProgram:
    """Return the entry for this key, and mark it as the most recently used.

    A new, empty entry is stored and returned if the key has none, or if a user-supplied function that the program calls
    now computes something else. Checking that traces those functions again. A new entry may evict old ones.
    """
    with _lock:
        entry = _entries.get(key)
        if entry is not None:
            _entries.move_to_end(key)
    checked = _checked_keys.get()
    is_checked = checked is not None and key in checked
    if checked is not None:
        checked.add(key)
    if entry is not None and (is_checked or entry.watch.is_unchanged()):
        return entry
    entry = CachedProgram()
    with _lock:
        _entries[key] = entry
        _drop_least_recently_used()
    return entry


def _drop_least_recently_used() -> None:
    """Bring the cache within both of its limits on size. The caller holds the lock."""
    with_user_code = [key for key, entry in _entries.items() if entry.watch.calls]
    for key in with_user_code[:-MAX_PROGRAMS_WITH_USER_CODE]:
        del _entries[key]
    while len(_entries) > MAX_PROGRAMS:
        _entries.popitem(last=False)
