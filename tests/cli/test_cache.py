"""The command as a process: its cache of compiled programs, its progress line, and Ctrl-C."""

import os
import select
import signal
import subprocess
import sys

import pytest

from jaxlinreg._cli import cache

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="it needs POSIX permissions and signals")

COMMAND = [sys.executable, "-m", "jaxlinreg"]


def as_user(tmp_path):
    ours = ("JAXLINREG_NO_CACHE", "XLA_FLAGS")
    return {name: value for name, value in os.environ.items() if name not in ours} | {"XDG_CACHE_HOME": str(tmp_path)}


@pytest.mark.long
def test_a_damaged_cache_changes_no_result_and_is_rebuilt(tmp_path):
    def run(*flags):
        line = [
            *COMMAND,
            *["select", "--factor", "a=0,1,2,5", "-k", "2", "--basis", "linear", "--criterion", "variance"],
            *flags,
        ]
        done = subprocess.run(line, env=as_user(tmp_path), capture_output=True, text=True, check=True, timeout=120)
        return done.stdout, done.stderr

    def entries():
        return {path: path.read_bytes() for path in tmp_path.glob("jaxlinreg/*/*")}

    expected = run("--no-cache")
    assert not (tmp_path / "jaxlinreg").exists()
    assert run() == expected and (first := entries())
    assert run() == expected and entries() == first
    assert (tmp_path / "jaxlinreg").stat().st_mode & 0o777 == 0o700
    for path, content in first.items():
        path.write_bytes(content[:200] + bytes([content[200] ^ 1]) + content[201:])
    damaged = entries()
    assert run() == expected
    assert entries() and not set(entries().values()) & set(damaged.values())


def test_the_cache_is_bounded_and_is_not_used_where_it_is_shared_or_cannot_be_made(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(cache, "MAX_BYTES", 25)
    folder = cache._private_folder()
    for age in range(4):
        (folder / str(age)).write_bytes(bytes(10))
        os.utime(folder / str(age), (100 - age,) * 2)
    (folder / "stray").mkdir()
    cache._trim(folder)
    assert sorted(path.name for path in folder.iterdir()) == ["0", "1", "stray"]
    folder.chmod(0o777)
    assert cache._private_folder() is None
    monkeypatch.setenv("XDG_CACHE_HOME", str(folder / "0"))
    assert cache._private_folder() is None


@pytest.mark.long
def test_a_terminal_shows_progress_and_one_ctrl_c_stops_a_long_design(tmp_path):
    line = [*COMMAND, "design", *(f"--factor=x{j}=0:1" for j in range(20)), "-n", "300", "-o", tmp_path / "runs.csv"]
    (screen, terminal), shown = os.openpty(), b""
    # A background job inherits an order to ignore Ctrl-C.
    start = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler); "
    line[1:3] = ["-c", start + "from jaxlinreg._cli import main; main()"]
    with subprocess.Popen(line, env=as_user(tmp_path), stderr=terminal) as process:
        try:
            while shown.count(b"Searching for the design (") < 12:
                assert select.select([screen], [], [], 120)[0]
                shown += os.read(screen, 4096)
            process.send_signal(signal.SIGINT)
            assert process.wait(20) == 130
        finally:
            process.kill()
    assert b"Interrupted." in os.read(screen, 4096) and not list(tmp_path.glob("*.csv"))
