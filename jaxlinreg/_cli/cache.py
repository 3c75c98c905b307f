"""Keep compiled programs between runs, with JAX's persistent cache. Nothing here may fail a run."""

import contextlib
import hashlib
import os
import platform
import re
import warnings
import zlib
from collections.abc import Iterator
from pathlib import Path

MAX_BYTES = 2**27


def _folder() -> Path:
    """One for each processor type and version, since a program may use instructions that another lacks."""
    import jax
    import jaxlib

    info = Path("/proc/cpuinfo")
    features = (
        re.findall(r"^(?:flags|Features|model name|CPU part)\s*:.*", info.read_text(), re.MULTILINE)[:2]
        if info.exists()
        else []
    )
    kind = hashlib.sha256(repr((platform.machine(), features or platform.processor())).encode()).hexdigest()[:16]
    home = Path(given) if os.path.isabs(given := os.environ.get("XDG_CACHE_HOME", "")) else Path.home() / ".cache"
    return home / "jaxlinreg" / f"{jax.__version__}-{jaxlib.__version__}-{kind}"


def _private_folder() -> Path | None:
    """Whoever can write there can run code, so a folder that others can write is not used."""
    try:
        for level in ((folder := _folder()).parent, folder):
            level.mkdir(0o700, parents=True, exist_ok=True)
            if hasattr(os, "getuid") and (level.stat().st_uid != os.getuid() or level.stat().st_mode & 0o022):
                return None
        return folder
    except (OSError, RuntimeError):
        return None


def _trim(folder: Path) -> None:
    """Remove the oldest programs, of any version, that pass the limit."""
    with contextlib.suppress(OSError):  # another run may be doing the same
        total = 0
        for path in sorted(filter(Path.is_file, folder.parent.rglob("*")), key=lambda path: -path.stat().st_mtime):
            if (total := total + path.stat().st_size) > MAX_BYTES:
                path.unlink()


def _checksum(path: Path) -> bytes:
    return os.fsencode(f"{path.name}:{zlib.crc32(path.read_bytes())}")


def _remove_damaged(folder: Path, record: Path) -> dict[Path, bytes]:
    """Remove the programs whose checksums are not on record, which JAX might run, and return the others' checksums."""
    sound = {}
    with contextlib.suppress(OSError):
        known = set(record.read_bytes().split()) if record.exists() else set()
        for path in filter(Path.is_file, folder.iterdir()):
            if (checksum := _checksum(path)) in known:
                sound[path] = checksum
            else:
                path.unlink(missing_ok=True)
    return sound


@contextlib.contextmanager
def keeping_compiled_programs(wanted: bool) -> Iterator[None]:
    """Turn the cache on for a run, and afterwards trim it and record its checksums."""
    if not wanted or os.environ.get("JAXLINREG_NO_CACHE") or (folder := _private_folder()) is None:
        yield
        return
    import jax

    record = folder.with_name(f"{folder.name}.checksums")
    sound = _remove_damaged(folder, record)
    jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    # JAX compiles afresh if it cannot read a program, as when another run is still writing it.
    warnings.filterwarnings("ignore", ".*persistent compilation cache")
    try:
        yield
    finally:
        _trim(folder)
        with contextlib.suppress(OSError):
            programs = filter(Path.is_file, folder.iterdir())
            record.write_bytes(b"\n".join(sound.get(path) or _checksum(path) for path in programs))
