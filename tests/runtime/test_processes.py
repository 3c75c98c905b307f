import importlib
import ipaddress
import json
import os
import signal
import socket
import subprocess
import sys
import threading

import numpy as np
import psutil
import pytest

from .. import reference
from ..reference import ROOT, close

SCRIPT = ROOT / "examples" / "two_processes.py"
TIMEOUT = 6


@pytest.mark.long
def test_two_processes_agree_with_dense_formulas(tmp_path):
    command = [sys.executable, SCRIPT, "--rounds", "2", "--save", tmp_path / "first.npz"]
    launcher = subprocess.Popen(command, stdout=subprocess.PIPE, text=True, start_new_session=True)
    try:
        output = launcher.communicate(timeout=180)[0]
    except subprocess.TimeoutExpired:
        os.killpg(launcher.pid, signal.SIGKILL)
        raise
    assert launcher.returncode == 0 and "Round 2" in output
    example, saved = importlib.import_module("examples.two_processes"), np.load(tmp_path / "first.npz")
    pool = np.concatenate([example.own_rows(0), example.own_rows(1)])
    labelled = np.arange(len(pool)) % example.ROWS_EACH < example.LABELLED_EACH
    x = pool[labelled]
    mean, covariance = reference.posterior(x, example.measure(x), np.eye(example.INPUTS), 100)
    close(saved["mean"], mean)
    close(saved["factor"].T @ saved["factor"], np.linalg.inv(covariance))
    assert set(saved["picks"] // example.ROWS_EACH) == {0, 1}
    chosen, best = reference.replay(pool, saved["picks"], np.linalg.inv(covariance), 100, eligible=~labelled)
    assert (1 - chosen / best).max() <= 1e-3
    promising = json.loads(output.rpartition("rows: ")[2])
    assert example.measure(pool[promising]).mean() > np.quantile(example.measure(pool), 0.99)


@pytest.mark.parametrize("victim", [0, 1])
@pytest.mark.long
def test_when_one_process_dies_the_other_fails(victim):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, SCRIPT, "--rounds", "400", "--timeout", str(TIMEOUT), "--port", str(port), "--process"]
    workers = [subprocess.Popen([*command, str(i)], stdout=subprocess.PIPE, text=True) for i in range(2)]
    watchdog = threading.Timer(180, lambda: [worker.kill() for worker in workers])
    watchdog.start()
    try:
        assert any(line.startswith("Round 1") for line in workers[0].stdout)
        sockets = [entry for worker in workers for entry in psutil.Process(worker.pid).net_connections()]
        listening = {entry.laddr.port: entry.laddr.ip for entry in sockets if entry.status == "LISTEN"}
        addresses = {number: ipaddress.ip_address(ip.removeprefix("::ffff:")) for number, ip in listening.items()}
        assert addresses[port].is_loopback
        # JAX's CPU collectives listen wherever this machine's name points.
        named = {ipaddress.ip_address(entry[4][0]) for entry in socket.getaddrinfo(socket.gethostname(), None)}
        assert all(address.is_loopback or address in named for address in addresses.values())
        workers[victim].kill()
        # One time-out to notice, one to give up on a clean shutdown, and one to spare.
        assert workers[1 - victim].wait(3 * TIMEOUT) != 0
    finally:
        watchdog.cancel()
        for worker in workers:
            worker.kill()
            worker.communicate()
