"""The compiled programs that are kept for later calls.

JAX keeps a program for as long as its jitted function lives. So each program has a jitted function of its own, and
dropping its entry here frees the machine code.
"""

import collections
import dataclasses
import threading
from collections.abc import Callable, Hashable
from typing import Any

from .usercode import Watch

# A program takes a few megabytes. One round of a campaign uses a few dozen at most.
MAX_PROGRAMS = 512
# A function that is written inside a loop is new in every turn, and its programs are never used again. They have a
# limit of their own, so that they do not push the others out.
MAX_PROGRAMS_WITH_USER_CODE = 128


@dataclasses.dataclass
class Entry:
    """One program for one set of shapes: its calls to users' code, and a jitted function for each compiler effort."""

    watch: Watch = dataclasses.field(default_factory=Watch)
    jitted: dict[int, Callable[..., Any]] = dataclasses.field(default_factory=dict)


_entries: collections.OrderedDict[Hashable, Entry] = collections.OrderedDict()
_lock = threading.RLock()


def entry_for(key: Hashable) -> Entry:
    """The entry that is kept for this key, or an empty one if there is none or its user code has changed."""
    with _lock:
        entry = _entries.get(key)
        if entry is not None:
            _entries.move_to_end(key)
    if entry is not None and entry.watch.is_unchanged():
        return entry
    entry = Entry()
    with _lock:
        _entries[key] = entry
        _drop_least_recently_used()
    return entry


def _drop_least_recently_used() -> None:
    with_user_code = [key for key, entry in _entries.items() if entry.watch.calls]
    for key in with_user_code[:-MAX_PROGRAMS_WITH_USER_CODE]:
        del _entries[key]
    while len(_entries) > MAX_PROGRAMS:
        _entries.popitem(last=False)
