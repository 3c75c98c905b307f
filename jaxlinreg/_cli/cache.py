"""Keep compiled programs between runs, with JAX's persistent cache. Nothing here may fail a run."""

import contextlib
import hashlib
import os
import platform
import re
import warnings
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


@contextlib.contextmanager
def keeping_compiled_programs(wanted: bool) -> Iterator[None]:
    """JAX compiles afresh when an entry is damaged, but never replaces it. So a warning of that empties the folder."""
    if not wanted or os.environ.get("JAXLINREG_NO_CACHE") or (folder := _private_folder()) is None:
        yield
        return
    import jax

    jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    show = warnings.showwarning
    damaged = list[object]()

    def noticing(message: Warning | str, *details: object) -> None:
        if "persistent compilation cache" not in str(message):
            show(message, *details)  # type: ignore[arg-type]
        elif "reading" in str(message) and not damaged:
            damaged.append(message)
            with contextlib.suppress(OSError):
                for path in filter(Path.is_file, folder.iterdir()):
                    path.unlink()

    warnings.showwarning = noticing  # type: ignore[assignment]
    try:
        yield
    finally:
        _trim(folder)
