import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from aebgpu.kernels.cpu import threads
from aebgpu.kernels.cpu.predict import predict as predict_into
from aebgpu.kernels.stack import HETEROSCEDASTIC, Shape
from aebgpu.ops.pbp.minibatch import minibatch
from aebgpu.ops.pbp.predict import predict
from aebgpu.ops.pbp.sweep import sweep
from tests.networks import batches, problem

COUNTS = [300, 290, 250]
FORKS = """
import os, signal, threading, time
import torch
from aebgpu.ops.pbp.predict import predict
from tests.networks import ODD_SHAPES, problem

stack, visits = problem(ODD_SHAPES[4], [9000])
visits.table

def work():
    return predict(stack, visits)

def work_on():
    while threading.main_thread().is_alive():
        work()
    print(int(work().isnan().any()))

torch.get_num_threads = lambda: 2
worker = threading.Thread(target=work_on)
worker.start()
for pause in (0.05, 0.3, 0.1):  # the worker imports, then compiles, then runs
    time.sleep(pause)
    if not os.fork():
        signal.alarm(60)
        os._exit(0 if work().isfinite().all() else 1)
    print(os.wait()[1], flush=True)
"""


def trained(seed=0):
    stack, visits = problem(Shape((30, 90, 90, 2), HETEROSCEDASTIC), COUNTS, seed=seed)
    sweep(stack, visits, 0, torch.tensor(COUNTS), torch.zeros(3, dtype=torch.int64))
    minibatch(stack, visits, 1, batches([[0, 100, count] for count in COUNTS]))
    return torch.cat([part.flatten() for part in (*stack[1:], predict(stack, visits))])


@pytest.mark.parametrize("count", [1, 2, 5])
@pytest.mark.parametrize("long_work", [0, 10**12], ids=["interruptible", "short"])
def test_results_do_not_depend_on_the_threads(monkeypatch, count, long_work):
    expected = trained()
    monkeypatch.setattr(torch, "get_num_threads", lambda: count)
    monkeypatch.setattr(threads, "_LONG_WORK", long_work)
    assert torch.equal(trained(), expected)


def test_several_callers_at_once(monkeypatch):
    expected = [trained(seed) for seed in range(6)]
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    with ThreadPoolExecutor(6) as callers:
        assert all(map(torch.equal, callers.map(trained, range(6)), expected))


def test_an_error_in_another_thread_is_raised(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    with pytest.raises(ZeroDivisionError):
        threads.run_in_parallel(lambda thread, _threads: 1 / (thread - 1), 2, 10**9)


@pytest.mark.skipif(signal.getsignal(signal.SIGINT) is signal.SIG_IGN, reason="a background job ignores Ctrl-C")
@pytest.mark.parametrize("operation", ["sweep", "minibatch", "predict"])
def test_ctrl_c_stops_a_kernel_part_of_the_way(operation):
    """The rows would take many seconds. Each adds a half to the noise's `a`, or fills in its place in `out`."""
    trained()
    rows = 200_000
    stack, visits = problem(Shape((2, 1000, 1000, 2), HETEROSCEDASTIC), [rows])
    out = torch.full((2, 1, rows, 2), torch.nan)
    calls = {
        "sweep": lambda: sweep(stack, visits, 0, torch.tensor([rows]), torch.zeros(1, dtype=torch.int64)),
        "minibatch": lambda: minibatch(stack, visits, 0, batches(torch.arange(0, rows + 1, 100)[None])),
        "predict": lambda: predict_into(stack, visits, out),
    }
    threading.Timer(0.3, signal.pthread_kill, (threading.get_ident(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        calls[operation]()
    assert stack.noise[0, 0, 0] < rows / 2
    assert out[0, 0, -1].isnan().all()


@pytest.mark.exhaustive
def test_a_thread_works_on_through_forks_and_the_end_of_the_main_thread(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    assert subprocess.check_output([sys.executable, "-c", FORKS], text=True).split() == ["0"] * 4
