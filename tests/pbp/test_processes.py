"""Forks, threads, Ctrl-C and an install that cannot be written to."""

import os
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

import aebgpu
from aebgpu import PBPRegressor
from aebgpu.pbp.training import cohort

FIT = """
import numpy as np
from aebgpu import PBPRegressor

X = np.random.default_rng(0).standard_normal((300, 3))

def works():
    model = PBPRegressor(n_epochs=2, n_estimators=2, random_state=0, device="cpu").fit(X, X[:, 0])
    return model.partial_fit(X[:9], X[:9, 0]).score(X, X[:, 0]) > 0.9
"""
FORKS = """
import os, signal, threading, time
import torch
from aebgpu.pbp.training import finishing

torch.set_num_threads(2)
is_inside = threading.Event()
fit_head = finishing.fit_head

def announced(*arguments):
    is_inside.set()
    return fit_head(*arguments)

def work_on():
    while threading.main_thread().is_alive():
        works()
    print(int(not works()))

finishing.fit_head = announced
threading.Thread(target=work_on).start()
for pause in (0, 0, 0.02, 0.05):  # with no pause, the other thread holds the limit on BLAS's threads
    is_inside.clear()
    is_inside.wait()
    time.sleep(pause)
    if not os.fork():
        signal.alarm(60)
        os._exit(not works())
    print(os.wait()[1], flush=True)
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_thread_fits_on_through_forks_and_the_end_of_the_main_thread():
    environment = os.environ | {"OMP_WAIT_POLICY": "passive", "OPENBLAS_NUM_THREADS": "2"}
    assert subprocess.check_output([sys.executable, "-c", FIT + FORKS], text=True, env=environment).split() == ["0"] * 5


@pytest.mark.exhaustive
def test_a_read_only_install_and_home(tmp_path):
    """Files stand where the folders of the caches would go, since permissions do not bind root."""
    site = tmp_path / "site"
    shutil.copytree(Path(aebgpu.__file__).parent, site / "aebgpu", ignore=shutil.ignore_patterns("__pycache__"))
    for package in list(site.rglob("__init__.py")):
        package.with_name("__pycache__").touch()
    (home := tmp_path / "home").touch()
    before = set(tmp_path.rglob("*"))
    environment = {name: value for name, value in os.environ.items() if "CACHE" not in name}
    environment |= {"HOME": str(home), "PYTHONPATH": str(site), "NUMBA_OPT": "0"}  # which compiles sooner
    script = FIT + "import aebgpu; print(aebgpu.__file__, works())"
    output = subprocess.check_output([sys.executable, "-c", script], text=True, cwd=tmp_path, env=environment)
    assert output.split() == [str(site / "aebgpu" / "__init__.py"), "True"]
    assert set(tmp_path.rglob("*")) == before


@pytest.mark.skipif(signal.getsignal(signal.SIGINT) is signal.SIG_IGN, reason="a background job ignores Ctrl-C")
def test_ctrl_c_stops_the_views_part_of_the_way(monkeypatch):
    """The rows would take seconds. Each adds a half to the noise's `a`."""
    X = np.random.default_rng(0).standard_normal((100_000, 1))
    model = PBPRegressor(n_epochs=1, n_estimators=16, batch_size=1, device="cpu")
    model.fit(X[:9], X[:9, 0])
    stacks = []
    sweep = cohort.sweep
    interruption = threading.Timer(0.1, signal.pthread_kill, (threading.get_ident(), signal.SIGINT))

    def watched(stack, *arguments):
        stacks.append(stack)
        if stacks[0] is stack:
            interruption.start()
        sweep(stack, *arguments)

    monkeypatch.setattr(cohort, "sweep", watched)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    with pytest.raises(KeyboardInterrupt):
        model.fit(X, X[:, 0])
    assert all(stack.noise[..., 0].min() < len(X) / 10 for stack in stacks)


def test_threads_fit_and_predict_at_once(table):
    X, y = table(100)
    shared = PBPRegressor(n_epochs=1, n_estimators=2).fit(X, y)

    def work(seed):
        own = PBPRegressor(n_epochs=2, n_estimators=2, random_state=seed, device="cpu").fit(X, y)
        return own.predict(X), shared.predict_distribution(X).quantile(0.9)

    with ThreadPoolExecutor(3) as pool:
        found = list(pool.map(work, range(3)))
    np.testing.assert_allclose(found, list(map(work, range(3))), rtol=1e-5)
    assert torch.get_num_threads() == 1
