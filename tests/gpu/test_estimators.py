"""The estimators' own code on a pretend GPU: devices, streams, waits and memory."""

import copy
import pickle

import numpy as np
import pytest
import torch
from sklearn.base import clone

from aebgpu import PBPClassifier, PBPRegressor, fit_many, load
from aebgpu.pbp.inputs import arrays
from aebgpu.pbp.training import cohort, feed, loop
from aebgpu.pbp.training.ranks import Ranks
from tests.marks import exhaustive

QUICK = {"n_epochs": 2, "n_estimators": 2, "batch_size": 4096, "random_state": 0}  # as a GPU's "auto" is
TINY = QUICK | {"hidden_layer_sizes": 3, "head": False}
SECOND = torch.device("cuda", 1)


def every_result(model, X, y):
    d = model.predict_distribution(X)
    results = [model.predict(X), model.sample_functions(2, random_state=0)(X)]
    if isinstance(model, PBPClassifier):
        return [*results, model.predict_proba(X), d.probs, d.entropy, d.epistemic_entropy, d.aleatoric_entropy]
    results += [*model.predict(X, return_std=True), d.mean, d.std, d.epistemic_var, d.aleatoric_var, *d.interval()]
    return [*results, d.log_prob(y), d.cdf(y), d.crps(y), d.sample(2, random_state=0)]


def assert_close(results, expected):
    for ours, theirs in zip(results, expected, strict=True):
        np.testing.assert_allclose(torch.as_tensor(ours).cpu(), theirs, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("kind", ["counts", "paper", "three classes", *exhaustive("shares", "two classes")])
def test_every_call_on_a_frame_stays_on_its_gpu_and_agrees_with_the_cpu(pretend_gpu, table, tmp_path, kind):
    X, y = table(120)
    make, y, options = {
        "counts": (PBPRegressor, y.clip(0).round(), {"target": "count", "batch_size": 32}),
        "shares": (PBPRegressor, np.c_[y / 4, X.rooms / 6].clip(0, 1), {}),
        "paper": (PBPRegressor.paper, y, {"batch_size": 1}),
        "two classes": (PBPClassifier, y > 2, {}),
        "three classes": (PBPClassifier, np.digitize(y, [1, 3]), {}),
    }[kind]
    classes = {"classes": np.unique(y)} if make is PBPClassifier else {}

    def results(device):
        model = make(device=device, checkpoint=tmp_path / device[:3], **QUICK | options)
        model.fit(X[:100], y[:100], np.arange(100) % 3, np.arange(100) // 2)
        model.set_params(checkpoint=None).partial_fit(X[100:], y[100:]).set_params(warm_start=True).fit(X, y)
        model.save(tmp_path / "model")
        stream = clone(model)
        for rows in (slice(1), slice(1, 30), slice(30, 31), slice(31, None)):
            stream.partial_fit(X[rows], y[rows], **classes)
        models = [model, stream, load(tmp_path / "model", device), *fit_many(model, [(X, y), (X[:90], y[:90])])]
        assert {each.device_ for each in models} == {torch.device(device)}
        found = [
            result for each in models for result in (*every_result(each, X[:20], y[:20]), each.feature_importances_)
        ]
        assert {type(result) for result in found} == {np.ndarray}
        return found

    assert_close(results("cuda:1"), results("cpu"))
    assert pretend_gpu.contexts == {1}


@pytest.mark.parametrize("make", [PBPRegressor, PBPClassifier])
@pytest.mark.parametrize(
    ("device", "rows_on"), [("auto", "cuda:1"), ("cuda:0", "cuda:1"), ("cpu", "cuda:0"), ("cuda:1", "cpu")]
)
def test_results_come_back_to_the_device_of_the_rows(pretend_gpu, problem, make, device, rows_on):
    X, y = problem(60)
    y = y if make is PBPRegressor else (y > 100) * 1
    weight = np.arange(60) % 3
    groups = np.arange(60) // 2
    expected = make(device="cpu", **QUICK).fit(X, y, weight, groups).partial_fit(X, y)
    on_device = [torch.tensor(each, device=rows_on) for each in (X, y, weight, groups)]
    model = make(device=device, **QUICK).fit(*on_device).partial_fit(*on_device[:2])
    results = every_result(model, *on_device[:2])
    assert str(model.device_) == (rows_on if device == "auto" else device)
    assert {str(result.device) for result in results} == {rows_on}
    assert_close(results, every_result(expected, X, y))
    assert model.score(*on_device[:3]) == pytest.approx(expected.score(X, y, weight), abs=1e-3)

    x = on_device[0].requires_grad_()
    for function in (model.sample_functions(2), lambda x: model.to_module()(x).mean):
        (slopes,) = torch.autograd.grad(function(x)[..., 0].sum(), x)
        assert slopes.device == x.device
        assert slopes.abs().sum() > 0


def test_a_warm_start_that_outgrows_its_first_rows(pretend_gpu, problem):
    X, y = problem(40)
    models = [PBPRegressor(device=device, warm_start=True, **TINY) for device in ("cuda", "cpu")]
    assert_close(*([model.fit(X[:5], y[:5]).fit(X, y).predict(X)] for model in models))
    assert models[0].model_.likelihood.seen.weight.item() == len(y)


def test_a_module_and_a_pickle_are_on_the_cpu(pretend_gpu, problem):
    X, y = problem(50)
    model = PBPRegressor(device="cuda", **QUICK).fit(X, y)
    expected = model.predict(X)
    module = model.to_module()
    assert {tensor.device.type for tensor in module.state_dict().values()} == {"cpu"}
    np.testing.assert_allclose(module(torch.tensor(X)).mean.detach()[:, 0], expected, rtol=1e-4)
    moved = copy.deepcopy(module).to(SECOND)(torch.tensor(X, device=SECOND)).mean
    np.testing.assert_allclose(moved.detach().cpu()[:, 0], expected, rtol=1e-4)
    twin = pickle.loads(pickle.dumps(model))
    assert twin.device_.type == "cpu"
    np.testing.assert_array_equal(twin.predict(X), expected)


def test_a_fit_resumes_on_another_device(pretend_gpu, table, tmp_path, monkeypatch):
    X, y = table(100)
    model = PBPRegressor(checkpoint=tmp_path / "checkpoint", device="cuda", **QUICK)
    expected = clone(model).set_params(checkpoint=None).fit(X, y).predict(X)
    end = cohort.Cohort.end
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):  # noqa: PT012
        patch.setattr(cohort.Cohort, "end", lambda self, epoch: 1 / (epoch - 1) and end(self, epoch))
        clone(model).set_params(device="cpu").fit(X, y)
    assert len(load(model.checkpoint).history_) == 1
    np.testing.assert_allclose(model.fit(X, y).predict(X), expected, rtol=1e-3)


def test_a_default_fit_takes_the_steps_of_batch_size_4096_and_no_row_by_itself(pretend_gpu, problem):
    X, y = problem(3000)
    on_gpu = PBPRegressor(device="cuda", **QUICK | {"batch_size": "auto"}).fit(X, y)
    on_cpu = PBPRegressor(device="cpu", **QUICK).fit(X, y)
    assert "sweep" not in pretend_gpu.launches
    assert [entry["steps"] for entry in on_gpu.history_] == [entry["steps"] for entry in on_cpu.history_]
    assert_close([on_gpu.predict(X)], [on_cpu.predict(X)])


@pytest.mark.parametrize(("device", "precision"), [("cuda", "high"), ("cpu", "medium")])
def test_reduced_precision_leaves_the_error_bars_alone(pretend_gpu, reduced_precision, device, precision):
    """On noiseless rows, the Gaussian process's variance is what remains when large terms cancel."""
    X = np.random.default_rng(0).standard_normal((400, 3))
    X[:, 2] = X[:, 1] + 0.02 * X[:, 2]
    y = np.sin(X[:, 0]) + X[:, 1]

    def deviations():
        model = PBPRegressor(device=device, **QUICK).fit(X[:300], y[:300])
        draws = model.sample_functions(8, random_state=0)(X[300:])
        var = model.to_module().to(device)(torch.tensor(X[300:], device=device)).var
        return model.predict(X[300:], return_std=True)[1], draws.std(0), var.detach().cpu()[:, 0].sqrt()

    expected = deviations()
    with reduced_precision(precision):
        np.testing.assert_allclose(deviations(), expected, rtol=0.02)


def test_each_view_has_a_stream_of_its_own(pretend_gpu, problem, monkeypatch):
    streams = {}
    minibatch = cohort.minibatch

    def noted(stack, *arguments):
        streams.setdefault(stack.shape, set()).add(torch.cuda.current_stream())
        minibatch(stack, *arguments)

    monkeypatch.setattr(cohort, "minibatch", noted)
    for _ in range(2):
        model = PBPRegressor(device="cuda", **QUICK).fit(*problem(50))
    assert [len(own) for own in streams.values()] == [1] * len(model.model_.ensemble.views)
    assert len(set.union(*streams.values()) - {torch.cuda.default_stream()}) == len(streams) > 1


@pytest.fixture
def waits_by_epoch(pretend_gpu, monkeypatch):
    """For each epoch of the fits so far, the lines that waited in it, or in the decision to run it."""
    waits = []
    epochs = loop.Training.epochs

    def counted(training, verbose):
        pretend_gpu.waits.clear()
        for done in epochs(training, verbose):
            waits.append(dict(pretend_gpu.waits))
            pretend_gpu.waits.clear()
            yield done

    monkeypatch.setattr(loop.Training, "epochs", counted)
    return waits


@pytest.mark.parametrize("make", [PBPRegressor, PBPRegressor.paper, PBPClassifier])
@pytest.mark.parametrize("batch_size", [1, 32])
def test_given_epochs_never_wait(waits_by_epoch, table, make, batch_size):
    X, y = table(100)
    y = np.digitize(y, [1, 3])
    model = make(device="cuda", **QUICK | {"n_epochs": 4, "batch_size": batch_size})
    fit_many(model, [(X, y), (X, y, np.arange(100))])
    assert waits_by_epoch[:4] == [{}] * 4


def test_automatic_epochs_wait_only_to_decide_whether_to_stop(waits_by_epoch, problem):
    PBPRegressor(device="cuda", **TINY | {"n_epochs": "auto"}).fit(*problem(30))
    waits = [sum(each.values()) for each in waits_by_epoch]
    assert max(waits) == 1
    assert sum(waits) <= len(waits) / 2 + 1
    assert {line.partition(":")[0] for each in waits_by_epoch for line in each} == {"aebgpu/pbp/training/loop.py"}


@pytest.fixture
def loads(monkeypatch, small_chunks):
    """The chunks that have been read from the caller's rows."""
    chunks = []
    load_chunk = feed.Feed._load
    monkeypatch.setattr(feed.Feed, "_load", lambda self, chunk: chunks.append(chunk) or load_chunk(self, chunk))
    return chunks


@pytest.mark.parametrize("rows", ["frame", "on the GPU"])
def test_chunks_are_uploaded_once_and_then_no_epoch_waits(pretend_gpu, waits_by_epoch, loads, problem, table, rows):
    X, y = table(2000) if rows == "frame" else problem(6000)
    X = X.assign(shop=X.shop.mask(X.index == 0, "rare")) if rows == "frame" else torch.tensor(X, device=SECOND)
    model = PBPRegressor(device=SECOND, **TINY | {"n_epochs": 3}).fit(X, y)
    assert sorted(loads) == list(range(len(loads)))
    assert len(loads) > 2
    assert waits_by_epoch[1:] == [{}, {}]
    assert pretend_gpu.contexts == {1}
    assert_close([model.predict(X[:50])], [model.set_params(device="cpu").fit(X, y).predict(X[:50]).tolist()])


def test_repeated_large_fits_stay_resident_although_torch_caches_the_memory(pretend_gpu, loads, problem, monkeypatch):
    X, y = problem(6000)
    model = PBPRegressor(device="cuda", **TINY)
    clone(model).fit(X, y)
    assert pretend_gpu.allocated_bytes == 0
    once = sorted(loads)
    streams = len(pretend_gpu._streams)
    pretend_gpu.limit_memory(2 * pretend_gpu.peak_bytes)
    total = pretend_gpu.card.total_memory
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _device: (0, total))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _device: total)
    for _ in range(2):
        loads.clear()
        model.fit(X, y)
        assert sorted(loads) == once
    assert len(pretend_gpu._streams) == streams


def test_running_out_of_memory_for_a_chunk_leads_to_streaming(pretend_gpu, small_chunks, problem, monkeypatch):
    X, y = problem(12_000)
    model = PBPRegressor(device="cuda", **TINY)
    expected = clone(model).fit(X, y).predict(X)
    load_chunk = feed.Feed._load
    failures = []

    def cramped(self, chunk):
        if len(getattr(self, "_resident", ())) > 2:
            failures.append(chunk)
            raise torch.OutOfMemoryError
        return load_chunk(self, chunk)

    monkeypatch.setattr(feed.Feed, "_load", cramped)
    np.testing.assert_array_equal(model.fit(X, y).predict(X), expected)
    assert len(failures) == 1


@pytest.mark.parametrize("checkpointed", [False, True])
def test_a_step_out_of_memory_leads_to_streaming(
    pretend_gpu, small_chunks, problem, monkeypatch, tmp_path, checkpointed
):
    X, y = problem(6000)
    model = PBPRegressor(device="cuda", **QUICK | {"n_epochs": 3})
    expected = clone(model).fit(X, y)
    run_epoch = loop.Training._run_epoch
    failures = []

    def cramped(self, epoch, cohorts):
        run_epoch(self, epoch, cohorts)
        if epoch == 1 and self.feeds[0]._resident:
            failures.append(epoch)
            raise torch.OutOfMemoryError

    monkeypatch.setattr(loop.Training, "_run_epoch", cramped)
    model.set_params(checkpoint=tmp_path / "checkpoint" if checkpointed else None).fit(X, y)
    np.testing.assert_array_equal(model.predict(X), expected.predict(X))
    assert model.history_ == expected.history_
    assert failures == [1]


def test_a_model_too_large_for_the_gpu_is_refused(pretend_gpu, problem):
    pretend_gpu.limit_memory(10**9)
    with pytest.raises(MemoryError, match=r"needs about .* cuda:0 has 1.0 GB free"):
        PBPRegressor((2000, 2000), device="cuda").fit(*problem(20))


@pytest.mark.parametrize("make", [PBPRegressor, PBPClassifier])
def test_one_row_waits_to_go_up_to_be_checked_and_to_come_down(pretend_gpu, table, problem, make):
    for X, y in (table(100), problem(100)):
        model = make(device="cuda", **QUICK).fit(X, np.digitize(y, np.quantile(y, [0.3, 0.6])))
        model.predict(X[:1])
        pretend_gpu.waits.clear()
        model.predict(X[:1])
        assert pretend_gpu.waits.total() <= 3, pretend_gpu.waits
    row = torch.tensor(X[:1], device="cuda")
    pretend_gpu.waits.clear()
    getattr(model, "predict_proba", model.predict)(row)
    assert pretend_gpu.waits.total() == 1


@pytest.mark.parametrize("kind", ["default", "wide rows", "many classes", "many members", "draws"])
def test_a_prediction_takes_at_most_a_gigabyte(pretend_gpu, monkeypatch, kind):
    """Blocks of a 64th of their size must take a 64th of that."""
    blocks = arrays.blocks
    monkeypatch.setattr(arrays, "blocks", lambda rows, size, *device: blocks(rows, 64 * size, *device))
    X = np.random.default_rng(0).standard_normal((4000, 600 if kind == "wide rows" else 5))
    options = {"wide rows": TINY | {"ramps": False}, "many members": TINY | {"n_estimators": 64}}.get(kind, QUICK)
    make = PBPClassifier if kind == "many classes" else PBPRegressor
    model = make(device="cuda", **options | {"n_epochs": 1}).fit(X[:200], np.arange(200) % 50)
    predict = model.sample_functions(100) if kind == "draws" else model.predict_distribution
    predict(X[:1])
    torch.cuda.reset_peak_memory_stats()
    pretend_gpu.launches.clear()
    before = pretend_gpu.allocated_bytes
    predict(X)
    assert pretend_gpu.launches["encode"] > 1
    assert pretend_gpu.peak_bytes - before < 1e9 / 64


def test_a_prediction_out_of_memory_takes_smaller_blocks(pretend_gpu, table):
    X, y = table(600)
    model = PBPRegressor(device="cuda", **QUICK).fit(X[:100], y[:100])
    draws = model.sample_functions(2, random_state=0)
    draws(X[:1])
    torch.cuda.reset_peak_memory_stats()
    expected = model.predict(X, return_std=True)
    needed = pretend_gpu.peak_bytes - pretend_gpu.allocated_bytes
    expected_draws = draws(X)
    pretend_gpu.limit_memory(needed // 5)
    np.testing.assert_allclose(model.predict(X, return_std=True), expected, rtol=1e-5)
    np.testing.assert_allclose(draws(X), expected_draws, rtol=1e-4, atol=1e-5)
    pretend_gpu.limit_memory(0)
    with pytest.raises(torch.OutOfMemoryError):
        model.predict(X)


@pytest.fixture
def two_ranks(monkeypatch):
    """This process, and a twin that says what it says. The twin's facts are changed by the dict that this gives."""
    changes = {}

    def gather(_ranks, value):
        is_changed = isinstance(value, dict) and changes.keys() <= value.keys()
        return [value, value | changes if is_changed else value]

    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_rank", lambda: 0)
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda: 2)
    monkeypatch.setattr(
        Ranks, "combine", property(lambda ranks: (lambda sums: sums.mul_(2)) if ranks.distributed else None)
    )
    monkeypatch.setattr(Ranks, "gather", lambda ranks, value: gather(ranks, value) if ranks.distributed else [value])
    return changes


def test_ranks_take_their_gpu_however_small_the_work(pretend_gpu, two_ranks, table):
    X, y = table(60)
    assert PBPRegressor(**TINY).fit(X, y).device_.type == "cpu"
    with torch.cuda.device(SECOND):
        model = PBPRegressor(distributed=True, **QUICK).fit(X, y).partial_fit(X, y)
    assert model.device_ == SECOND
    assert pretend_gpu.contexts == {1}
    two_ranks["the kind of device"] = "cpu"
    with pytest.raises(ValueError, match="disagree on the kind of device: rank 0 has cuda, but rank 1 has cpu"):
        model.fit(X, y)
