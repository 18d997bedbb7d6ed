import subprocess
import sys
import tracemalloc
import types
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.base import clone

from aebgpu import PBPClassifier, PBPRegressor, fit_many, load
from aebgpu.pbp.inputs import arrays
from aebgpu.pbp.training import cohort, feed, finishing
from aebgpu.pbp.training.folds import deal


@given(cards=st.integers(0, 500), hands=st.integers(1, 40), seed=st.integers(0, 2**31))
def test_hands_part_the_cards_and_survive_more(cards, hands, seed):
    dealt = [deal(cards, hands, hand, seed) for hand in range(hands)]
    assert sorted(np.concatenate(dealt)) == list(range(cards))
    np.testing.assert_array_equal(deal(cards + 77, hands, 0, seed)[: len(dealt[0])], dealt[0])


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
    model = PBPRegressor(50, n_estimators=2, n_epochs=10, batch_size=4096, ramps=False, head=False, random_state=0)
    batched, exact = scores(model.fit(X, y)), scores(model.set_params(batch_size=1).fit(X, y))
    assert batched != exact
    assert batched[0] == pytest.approx(exact[0], rel=0.02)
    assert batched[1] == pytest.approx(exact[1], abs=0.03)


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
    others = max(loads)
    assert others > 3
    assert sorted(loads) == [0, *np.arange(1, others + 1).repeat(6 + 1)]  # a last pass balances the total
    assert scores(model)[0] < 3.3


@pytest.fixture
def releases(monkeypatch):
    """Grows by one whenever the GPU's minibatch workspaces would be dropped."""
    calls = []
    kernels = types.SimpleNamespace(release_memory=lambda: calls.append(None))
    monkeypatch.setitem(sys.modules, "aebgpu.kernels.triton.minibatch", kernels)
    return calls


def test_a_fit_releases_its_workspaces_and_a_stream_keeps_them(problem, releases):
    model = PBPRegressor(n_epochs=1, device="cpu").partial_fit(*problem(30))
    assert not releases
    model.fit(*problem(30))
    fit_many(model, problem(30))
    assert len(releases) == 2


@pytest.mark.parametrize("fit", [lambda model, data: model.fit(*data), fit_many], ids=["fit", "fit_many"])
@pytest.mark.parametrize("place", [(feed.Feed, "_load"), (cohort.Cohort, "absorb")], ids=["first chunk", "step"])
def test_too_little_memory_names_the_cures(problem, small_chunks, monkeypatch, releases, fit, place):
    def full(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(*place, full)
    with pytest.raises(torch.OutOfMemoryError, match=r"lower n_estimators.*device='cpu'"):
        fit(PBPRegressor(), problem(4000))
    assert releases


@pytest.mark.parametrize("make", [PBPRegressor, PBPClassifier])
def test_many_members_are_calibrated_in_blocks(problem, monkeypatch, make):
    X, y = problem(12_000)
    y = (y // 10).astype(int)
    model = make(3, n_epochs=1, n_estimators=64, random_state=0, device="cpu")
    sizes = []
    predict_all = finishing.predict_all

    def measured(*arguments):
        sizes.append((outputs := predict_all(*arguments)).numel())
        return outputs

    def predictions():
        d = model.fit(X, y).predict_distribution(X[:50])
        return d.std if make is PBPRegressor else d.probs

    monkeypatch.setattr(finishing, "predict_all", measured)
    expected = predictions()
    assert max(sizes) <= 2**20 < sum(sizes)
    monkeypatch.setattr(arrays, "blocks", lambda rows, *_: [slice(0, rows)])
    np.testing.assert_allclose(predictions(), expected, rtol=1.3e-6, atol=1e-5)


def test_a_mixed_frame_is_not_copied_whole(small_chunks):
    values = np.random.default_rng(0).integers(0, 9, (100_000, 48))
    X = pd.DataFrame(values).astype({0: "Int64", 1: "Float32", 2: float})
    model = PBPRegressor(2, n_epochs=1, n_estimators=1, ramps=False, head=False, random_state=0, device="cpu")
    expected = model.fit(values, values[:, 0]).predict(values)
    tracemalloc.start()  # it sees NumPy's memory, but not the encoded chunks that torch holds
    try:
        model.fit(X, X[0])
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 4 * X.size
    np.testing.assert_array_equal(model.predict(X), expected)


@pytest.mark.exhaustive
def test_two_ranks_match_one_process(problem, scores, table, tmp_path):
    frame, prices = table(1000)
    frame.assign(price=prices).to_pickle(tmp_path / "table")
    X, y = problem(4000)
    order = y.argsort()  # so that neither shard would do alone
    np.savez(tmp_path / "rows.npz", X=X[order], y=y[order])
    single = PBPRegressor(50, n_epochs=6, n_estimators=3, batch_size=64, random_state=0, device="cpu").fit(X, y)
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

    first, second = (load(tmp_path / f"of_table{rank}") for rank in (0, 1))
    single = clone(single).set_params(hidden_layer_sizes="auto", n_epochs=3).fit(frame, prices)
    new, new_prices = table(1000, seed=1)
    np.testing.assert_array_equal(first.predict(new, return_std=True), second.predict(new, return_std=True))
    assert first.column_kinds_ == single.column_kinds_
    assert first.score(new, new_prices) == pytest.approx(single.score(new, new_prices), abs=0.04)
