import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.base import clone

from aebgpu import PBPRegressor, load
from aebgpu.kernels.stack import Likelihood, Shape
from aebgpu.pbp import feed
from aebgpu.pbp.schedule import step_bounds


@given(
    batch_size=st.sampled_from([1, 2, 100, 10**6, "auto"]),
    width=st.integers(1, 3000),
    absorbed=st.integers(0, 10**7),
    count=st.integers(0, 50_000),
    sweeping=st.booleans(),
)
def test_steps_cover_the_rows_once(batch_size, width, absorbed, count, sweeping):
    bounds = step_bounds(Shape((20, width, 1), Likelihood.GAUSSIAN), 1.0, batch_size, absorbed, count, sweeping)
    assert bounds[0] >= 0
    assert bounds[-1] == count
    assert ((np.diff(bounds) > 0) & (np.diff(bounds) <= (4096 if batch_size == "auto" else batch_size))).all()


@given(cards=st.integers(0, 500), hands=st.integers(1, 40), seed=st.integers(0, 2**31))
def test_hands_part_the_cards_and_survive_more(cards, hands, seed):
    dealt = [feed.deal(cards, hands, hand, seed) for hand in range(hands)]
    assert sorted(np.concatenate(dealt)) == list(range(cards))
    np.testing.assert_array_equal(feed.deal(cards + 77, hands, 0, seed)[: len(dealt[0])], dealt[0])


@pytest.mark.parametrize("make", [PBPRegressor, PBPRegressor.paper], ids=["default", "paper"])
@pytest.mark.parametrize("sizes", [(20,), (20, 20, 20)])
@pytest.mark.parametrize("batch_size", [16, 256, 10**6])
def test_no_batch_size_diverges(make, sizes, batch_size):
    random = np.random.default_rng(0)
    common = random.standard_t(2, (3000, 1))
    X = common + 0.1 * random.standard_t(2, (3000, 20))
    y = np.tanh(common[:, 0]) + 0.1 * random.standard_normal(3000)
    model = make(hidden_layer_sizes=sizes, batch_size=batch_size, n_estimators=1, n_epochs=15, random_state=0)
    assert np.std(model.fit(X, y).predict(X) - y) < 0.7 * y.std()


def test_growing_batches_match_the_exact_sweep(problem, scores, monkeypatch):
    X, y = problem(30_000)
    model = PBPRegressor(n_estimators=2, n_epochs=10, random_state=0)
    batched, exact = scores(model.fit(X, y)), scores(model.set_params(batch_size=1).fit(X, y))
    assert batched != exact
    assert batched[0] == pytest.approx(exact[0], rel=0.02)
    assert batched[1] == pytest.approx(exact[1], abs=0.03)


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(feed, "CHUNK_NUMBERS", 10_000)
    monkeypatch.setattr(feed, "_RUN_NUMBERS", 32)


def test_a_sorted_file_streams_to_the_same_model(problem, scores, small_chunks, tmp_path, monkeypatch):
    X, y = problem(12_000)
    order = y.argsort()
    X, y = X[order], y[order]
    np.save(tmp_path / "x.npy", X)
    model = PBPRegressor(n_epochs=6, n_estimators=3, random_state=0, device="cpu")
    resident = clone(model).fit(X, y)

    loads, load_chunk = [], feed.Feed._load
    monkeypatch.setattr(feed.Feed, "_load", lambda self, chunk: loads.append(chunk) or load_chunk(self, chunk))
    mapped = np.load(tmp_path / "x.npy", mmap_mode="r")
    np.testing.assert_array_equal(model.fit(mapped, y).predict(mapped), resident.predict(X))
    assert len(loads) == 1 + 5 * 6
    assert scores(model)[0] < 3.3


def test_running_out_of_memory_leads_to_streaming(problem, small_chunks, monkeypatch):
    X, y = problem(8000)
    model = PBPRegressor(n_epochs=3, random_state=0)
    expected, load_chunk = clone(model).fit(X, y).predict(X), feed.Feed._load

    def cramped(self, chunk):
        if len(getattr(self, "_resident", ())) > 2:
            raise torch.OutOfMemoryError
        return load_chunk(self, chunk)

    monkeypatch.setattr(feed.Feed, "_load", cramped)
    np.testing.assert_array_equal(model.fit(X, y).predict(X), expected)


def test_two_ranks_match_one_process(problem, scores, tmp_path):
    X, y = problem(4000)
    order = y.argsort()  # so that neither shard would do alone
    np.savez(tmp_path / "rows.npz", X=X[order], y=y[order])
    single = PBPRegressor(n_epochs=6, n_estimators=3, batch_size=64, random_state=0, device="cpu").fit(X, y)
    script = Path(__file__).with_name("two_ranks.py")
    ranks = [subprocess.Popen([sys.executable, script, tmp_path, str(rank)], cwd=script.parents[2]) for rank in (0, 1)]
    try:
        assert [rank.wait(timeout=240) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    first, second = (load(tmp_path / f"model{rank}") for rank in (0, 1))
    np.testing.assert_array_equal(first.predict(X, return_std=True), second.predict(X, return_std=True))
    assert scores(first)[0] == pytest.approx(scores(single)[0], rel=0.04)
    assert scores(first)[1] == pytest.approx(scores(single)[1], abs=0.04)
