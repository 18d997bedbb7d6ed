"""Memory on the host."""

import sys
import types

import numpy as np
import pandas as pd
import polars as pl
import psutil
import pytest
import torch
from scipy import sparse

from aebgpu import PBPClassifier, PBPRegressor, fit_many, memory
from aebgpu.pbp.inputs.arrays import CPU
from aebgpu.pbp.training import cohort
from bench.memory import peak_megabytes

TINY = {"hidden_layer_sizes": 3, "n_epochs": 1, "n_estimators": 2, "head": False, "device": "cpu"}
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def assert_frugal(predict):
    """At most twice the result, plus 200 MB."""
    results = []
    peak = peak_megabytes(lambda: results.append(np.asarray(predict())), CPU)["Host MB"]
    assert peak < 2 * results[0].nbytes / 1e6 + 200


@on_linux
def test_many_classes():
    X = np.random.default_rng(0).standard_normal((50_000, 4))
    model = PBPClassifier(**TINY).fit(X[:600], np.arange(600) % 200)
    assert_frugal(lambda: model.predict(X))
    assert_frugal(lambda: model.predict_distribution(X).probs)
    assert_frugal(lambda: model.predict_distribution(X[:2000]).epistemic_entropy)
    assert_frugal(lambda: model.sample_functions(50)(X[:2000]))


@on_linux
def test_many_members_targets_and_draws():
    X = np.random.default_rng(0).standard_normal((20_000, 4))
    model = PBPRegressor(**TINY | {"n_estimators": 64, "head": True}).fit(X[:200], np.abs(np.tile(X[:200], 3)))
    assert_frugal(lambda: model.predict(X, return_std=True))
    d = model.predict_distribution(X[:1000])
    assert_frugal(d.interval)
    assert_frugal(lambda: d.sample(1000))
    assert_frugal(lambda: model.predict_distribution(X[:60]).crps(d.mean[:60]))
    assert_frugal(lambda: model.sample_functions(200)(X[:5000]))


@on_linux
def test_a_wide_network():
    X = np.random.default_rng(0).standard_normal((10_000, 2))
    model = PBPRegressor(**TINY | {"hidden_layer_sizes": 4000}).fit(X[:20], X[:20, 0])
    assert_frugal(lambda: model.predict(X))
    assert_frugal(lambda: model.sample_functions(2)(X[:2000]))


@on_linux
@pytest.mark.parametrize("form", ["sparse", "memory map", "pandas", "polars"])
def test_rows_are_never_all_converted(form, tmp_path):
    """As float32 they would take 240 MB."""
    if form == "sparse":
        X = sparse.random_array((60_000, 1000), density=0.002, format="csr", rng=0)
    elif form == "memory map":
        X = np.lib.format.open_memmap(tmp_path / "x.npy", "w+", np.int8, (60_000, 1000))
    else:
        X = pd.DataFrame(np.zeros((600_000, 100), np.int8)).add_prefix("c").astype({"c0": "category"})
        X = X if form == "pandas" else pl.from_pandas(X.astype({"c0": str}))
    model = PBPRegressor(ramps=False, whiten=False, **TINY).fit(X[:50], np.arange(50))
    assert_frugal(lambda: model.predict(X))


@pytest.mark.parametrize("method", ["fit", "partial_fit", "fit_many"])
def test_a_model_too_large_for_memory_is_refused_before_it_is_made(problem, monkeypatch, tmp_path, method):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: types.SimpleNamespace(available=2e9))
    model = PBPRegressor((4000, 4000), n_estimators=8, device="cpu")
    train = (lambda *data: fit_many(model, data)) if method == "fit_many" else getattr(model, method)
    if method == "fit":
        model.checkpoint = tmp_path / "checkpoint"

    def refused():
        with pytest.raises(
            MemoryError, match=r"1\d\d,\d+,\d+ weights needs about \d\.\d GB.* 2.0 GB free. Lower n_est"
        ):
            train(*problem(20))

    assert (peak_megabytes(refused, CPU)["Host MB"] or 0) < 100
    assert not list(tmp_path.iterdir())


def test_the_allocators_own_failure_names_the_cures(problem, monkeypatch):
    monkeypatch.setattr(cohort.Cohort, "absorb", lambda *_: torch.empty(2**50))
    with pytest.raises(MemoryError, match=r"too little memory.*lower n_estimators"):
        PBPRegressor(**TINY).fit(*problem(20))


@pytest.mark.parametrize(
    ("membership", "folder", "limit", "use"),
    [
        ("0::/", "", "memory.max", "anon"),
        ("0::/jobs/7/step", "jobs/7", "memory.max", "anon"),
        ("4:memory:/docker/abc\n1:cpu:/docker/abc", "memory", "memory.limit_in_bytes", "total_rss"),
    ],
    ids=["container", "batch job", "container under version 1"],
)
def test_a_containers_limit_is_heeded(problem, monkeypatch, tmp_path, membership, folder, limit, use):
    """The page cache does not count, since it is given back."""
    unlimited = tmp_path / "jobs/7/step"
    unlimited.mkdir(parents=True)
    (tmp_path / "memory").mkdir()
    for place, value in ((unlimited, "max"), (tmp_path / folder, "3000000000")):
        (place / limit).write_text(f"{value}\n")
        (place / "memory.stat").write_text(f"file 900000000\n{use} 2000000000\n")
    (tmp_path / "cgroup").write_text(f"{membership}\n")
    monkeypatch.setattr(memory, "_MEMBERSHIPS", tmp_path / "cgroup")
    monkeypatch.setattr(memory, "_CGROUPS", tmp_path)
    assert memory.total_bytes() == 3e9
    with pytest.raises(MemoryError, match=r"cpu has 1.0 GB free"):
        PBPRegressor((2000, 2000), n_estimators=8, device="cpu").fit(*problem(20))
