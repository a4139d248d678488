import json
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.kernels.oracle import run_python

from .checks import CHECKS

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "OMP_NUM_THREADS": 1}


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    store = (tmp_path_factory.mktemp("gloo") / "store").as_uri()
    with ThreadPoolExecutor(2) as pool:
        outputs = pool.map(lambda rank: run_python("-m", "tests.distributed.checks", store, rank, **LOOPBACK), "01")
        return [json.loads(output.splitlines()[-1]) for output in outputs]


@pytest.mark.parametrize("check", [check.__name__ for check in CHECKS])
def test_two_processes_equal_one(ranks, check):
    for failures in ranks:
        assert failures[check] is None, failures[check]


def test_the_example_runs_under_torchrun():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    torchrun = ("-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}")
    output = run_python(*torchrun, "examples/tensor_parallel.py", **LOOPBACK)
    assert output.count("turned 4 of 8 heads; equal to one process: True") == 2
