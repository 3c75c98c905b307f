"""Keep a bounded number of compiled programs for later calls, and drop those that were used least recently.

JAX keeps compiled code for as long as its jitted function lives. So each program has a jitted function of its own for
each set of shapes, and dropping its entry here frees the machine code.
"""

import collections
import dataclasses
import threading
from collections.abc import Callable, Hashable
from typing import Any

from .usercode import Watch

# A program takes a few megabytes. One round of a campaign uses a few dozen at most.
MAX_PROGRAMS = 512
# A user's function that is written inside a loop is new in every turn, and its programs are never used again. Such
# programs have a limit of their own, so that they do not push the others out.
MAX_PROGRAMS_WITH_USER_CODE = 128


@dataclasses.dataclass
class CachedProgram:
    """What is kept of one program for one set of shapes.

    Attributes:
        watch: the calls to users' code that it made when it was traced.
        jitted: its jitted function for each of the compiler's levels of effort that has been asked for.
    """

    watch: Watch = dataclasses.field(default_factory=Watch)
    jitted: dict[int, Callable[..., Any]] = dataclasses.field(default_factory=dict)


# The most recently used entry comes last.
_entries: collections.OrderedDict[Hashable, CachedProgram] = collections.OrderedDict()
_lock = threading.RLock()


def cached_program(key: Hashable) -> CachedProgram:
    """Return the entry for this key. It is a new, empty one if there was none, or if its users' code has changed."""
    with _lock:
        entry = _entries.get(key)
        if entry is not None:
            _entries.move_to_end(key)
    if entry is not None and entry.watch.is_unchanged():
        return entry
    entry = CachedProgram()
    with _lock:
        _entries[key] = entry
        _drop_least_recently_used()
    return entry


def _drop_least_recently_used() -> None:
    """Bring the cache within both of its limits. The caller holds the lock."""
    with_user_code = [key for key, entry in _entries.items() if entry.watch.calls]
    for key in with_user_code[:-MAX_PROGRAMS_WITH_USER_CODE]:
        del _entries[key]
    while len(_entries) > MAX_PROGRAMS:
        _entries.popitem(last=False)
