"""Keep compiled programs from one call of the command to the next, with JAX's persistent cache.

A *program* is a function that XLA has compiled. JAX runs whatever it finds in the cache's folder, so the folder must be
private, and each program must match the checksum that was recorded for it (a CRC, which detects damage, not tampering).
The cache only saves time, so no fault in it may make the command fail.
"""

import contextlib
import hashlib
import os
import platform
import re
import warnings
import zlib
from collections.abc import Iterator
from pathlib import Path

# The cache is trimmed to this size after each command.
MAX_BYTES = 2**27


@contextlib.contextmanager
def keeping_compiled_programs(use_cache: bool) -> Iterator[None]:
    """Turn the cache on, and when the block ends trim it and record its checksums. JAX's settings are not restored.

    Do nothing if `use_cache` is False, if JAXLINREG_NO_CACHE is set, or if there is no private folder. Otherwise
    start by removing any program that does not match its checksum.
    """
    folder = _private_folder() if use_cache and not os.environ.get("JAXLINREG_NO_CACHE") else None
    if folder is None:
        yield
        return
    import jax

    record = folder.with_name(f"{folder.name}.checksums")
    checksums = _remove_damaged(folder, record)
    jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    # JAX compiles afresh if it cannot read a program, as when another process is still writing it.
    warnings.filterwarnings("ignore", ".*persistent compilation cache")
    try:
        yield
    finally:
        _trim(folder)
        with contextlib.suppress(OSError):
            programs = filter(Path.is_file, folder.iterdir())
            lines = [checksums[path] if path in checksums else _checksum(path) for path in programs]
            record.write_bytes(b"\n".join(lines))


def _processor_id() -> str:
    """Return a short hash of this machine's type of processor, and of the instructions that it has."""
    cpu_info = Path("/proc/cpuinfo")
    lines = []
    if cpu_info.exists():
        # These lines repeat for each core. The first two give the first core's model and its instructions.
        lines = re.findall(r"^(?:flags|Features|model name|CPU part)\s*:.*", cpu_info.read_text(), re.MULTILINE)[:2]
    description = lines if lines else platform.processor()
    return hashlib.sha256(repr((platform.machine(), description)).encode()).hexdigest()[:16]


def _folder_path() -> Path:
    """Return the folder for this version of JAX and this processor, whose instruction set the programs rely on."""
    import jax
    import jaxlib

    cache_home = os.environ.get("XDG_CACHE_HOME", "")
    home = Path(cache_home) if os.path.isabs(cache_home) else Path.home() / ".cache"
    return home / "jaxlinreg" / f"{jax.__version__}-{jaxlib.__version__}-{_processor_id()}"


def _private_folder() -> Path | None:
    """Make the cache's folder and return it, or return None if that fails or if other users could write there."""
    try:
        folder = _folder_path()
        for path in (folder.parent, folder):
            path.mkdir(mode=0o700, parents=True, exist_ok=True)
            if hasattr(os, "getuid") and (path.stat().st_uid != os.getuid() or path.stat().st_mode & 0o022):
                return None  # Another user owns it, or (0o022) the group or others may write to it.
        return folder
    except (OSError, RuntimeError):
        return None


def _trim(folder: Path) -> None:
    """Remove the cache's oldest files, of any version of JAX, until the rest take no more than `MAX_BYTES`."""
    with contextlib.suppress(OSError):  # Another process may be doing the same.
        newest_first = sorted(filter(Path.is_file, folder.parent.rglob("*")), key=lambda path: -path.stat().st_mtime)
        total_bytes = 0
        for path in newest_first:
            total_bytes += path.stat().st_size
            if total_bytes > MAX_BYTES:
                path.unlink()


def _checksum(path: Path) -> bytes:
    """Return a program's line in the record of checksums: its file's name and its CRC."""
    return os.fsencode(f"{path.name}:{zlib.crc32(path.read_bytes())}")


def _remove_damaged(folder: Path, record: Path) -> dict[Path, bytes]:
    """Remove the programs whose checksums are not in the record, and return the checksums of the others."""
    checksums = {}
    with contextlib.suppress(OSError):
        recorded = set(record.read_bytes().split()) if record.exists() else set()
        for path in filter(Path.is_file, folder.iterdir()):
            checksum = _checksum(path)
            if checksum in recorded:
                checksums[path] = checksum
            else:
                path.unlink(missing_ok=True)
    return checksums
