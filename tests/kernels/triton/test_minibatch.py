"""What is particular to the Triton minibatch and prediction kernels. `tests/ops/test_minibatch.py` has the rest."""

import functools
import gc
import threading
import weakref
from unittest import mock

import pytest
import torch

from aebgpu.kernels.cuda import jacobi
from aebgpu.kernels.stack import GAUSSIAN, HETEROSCEDASTIC, SOFTMAX, Shape, Stack, Visits
from aebgpu.kernels.triton.graphs import Repeater
from aebgpu.ops.pbp import kronecker, minibatch, predict
from tests.networks import ODD_SHAPES, assert_same_state, batches, check_predictions, name, problem

SMALL = ODD_SHAPES[0]
YEAR = Shape((90, 100, 2), HETEROSCEDASTIC)
WIDE = Shape((3, 130, 5), SOFTMAX)
LARGE = [
    YEAR,
    Shape((90, 100, 100, 1), GAUSSIAN),
    Shape((784, 400, 400, 10), SOFTMAX),
    Shape((20, 1100, 1024), GAUSSIAN),
]


@pytest.fixture
def device(use_backend):
    pytest.importorskip("aebgpu.kernels.triton.minibatch").release_memory()
    return use_backend("triton")


def trained(shape, bounds, turns=1, alone=None, **options):
    """With `alone`, only that network of the same problem, and without its empty steps."""
    stack, visits = problem(shape, bounds[:, -1].tolist(), **options)
    if alone is not None:
        stack, visits, bounds = member(stack, alone), Visits([visits.rows[alone]]), bounds[alone].unique()[None]
    for turn in range(turns):
        minibatch.minibatch(stack, visits, turn, batches(bounds))
    return stack


def in_order(visits):
    return Visits([rows._replace(seed=-1) for rows in visits.rows])


def assert_identical(stack, other):
    assert all(map(torch.equal, stack[1:], other[1:]))


def member(stack, index):
    return Stack(stack.shape, *(tensor[index : index + 1] for tensor in stack[1:]))


@pytest.mark.usefixtures("poisoned_memory")
@pytest.mark.parametrize(
    ("shape", "rows"),
    [(WIDE, 33), (Shape((130, 3, 130), HETEROSCEDASTIC), 3), (SMALL, 545)],
    ids=["several tiles of units", "many inputs and outputs", "several tiles in a part"],
)
def test_large_sizes(device, shape, rows):
    bounds = torch.tensor([[0, rows]])
    assert_same_state(trained(shape, bounds, device=device), trained(shape, bounds, dtype=torch.float64), 1e-5)


@pytest.mark.usefixtures("poisoned_memory")
@pytest.mark.parametrize(
    ("shape", "rows"), [(WIDE, 70), *(pytest.param(shape, 9001, marks=pytest.mark.gpu) for shape in LARGE)]
)
def test_wide_prediction(device, shape, rows):
    def outputs(**options):
        stack, visits = problem(shape, [rows, 5], **options)
        return predict.predict(stack, in_order(visits)).cpu().double()

    for out, exact in zip(outputs(device=device), outputs(dtype=torch.float64), strict=True):
        assert (out - exact).abs().max() <= 2e-5 * exact.abs().max()


@pytest.mark.usefixtures("poisoned_memory")
@pytest.mark.parametrize(
    "sizes",
    [(3, 16, 2), (3, 48, 2), (3, 128, 64, 4), (3, 64, 5, 33, 16, 32, 6), (3, 20, 256, 7, 130, 128, 2)],
    ids=["a full tile", "a part of a tile", "the largest tile", "deep", "deep and wide"],
)
def test_widths_that_leave_no_place_for_the_bias(device, sizes):
    shape = Shape(sizes, HETEROSCEDASTIC)
    bounds = torch.tensor([[0, 9]])
    assert_same_state(trained(shape, bounds, device=device), trained(shape, bounds, dtype=torch.float64), 1e-5)
    check_predictions(shape, [5], device)


def test_tf32_changes_nothing(device, reduced_precision):
    bounds = torch.tensor([[0, 20]])
    precise = trained(SMALL, bounds, device=device)
    with reduced_precision("high"):
        assert_identical(trained(SMALL, bounds, device=device), precise)


def test_a_factor_that_cannot_be_inverted_gives_the_step_of_independent_weights(device, monkeypatch):
    bounds = torch.tensor([[0, 20]])
    monkeypatch.setattr(jacobi, "MAX_SWEEPS", 0)
    monkeypatch.setattr(kronecker, "RIDGE", 1.0)
    assert_same_state(trained(SMALL, bounds, device=device), trained(SMALL, bounds, dtype=torch.float64), 1e-5)


def test_a_network_does_not_depend_on_its_company(device, monkeypatch):
    bounds = torch.tensor([[0, 20, 20], [0, 3, 40]])
    together = trained(SMALL, bounds, device=device)
    assert_identical(member(together, 0), trained(SMALL, bounds, alone=0, device=device))
    monkeypatch.setattr("aebgpu.kernels.triton.minibatch._WORKSPACE_BYTES", 1)
    assert_identical(together, trained(SMALL, bounds, device=device))


@pytest.mark.filterwarnings("ignore:invalid value")
def test_a_call_leaves_nothing_behind(device):
    bounds = torch.tensor([[0, 5]])
    clean = trained(SMALL, bounds, device=device)
    stack, visits = problem(SMALL, [5], device)
    visits.rows[0].y.fill_(torch.nan)
    minibatch.minibatch(stack, visits, 0, batches(bounds))
    assert stack.mean.isnan().all()
    data = [weakref.ref(tensor) for tensor in (stack.mean, visits.rows[0].x)]
    del stack, visits
    gc.collect()
    assert [reference() for reference in data] == [None, None]
    assert_identical(clean, trained(SMALL, bounds, device=device))


@pytest.mark.usefixtures("poisoned_memory")
def test_a_process_without_rows_combines_alike(device):
    def combined(rows):
        seen = []
        minibatch.minibatch(*problem(SMALL, [40], device), 0, batches([[0, rows]]), lambda t: seen.append(t.clone()))
        return seen

    busy, idle = combined(40), combined(0)
    assert [tensor.shape for tensor in busy] == [tensor.shape for tensor in idle]
    assert all(tensor.isfinite().all() and tensor.any() for tensor in busy)
    assert not any(tensor.any() for tensor in idle)


def test_graphs_replay_every_step_and_are_captured_once(monkeypatch):
    captured, done = [], []

    def capture(_self, steps):
        captured.append(steps)
        return mock.Mock(replay=lambda: done.append(steps))

    monkeypatch.setattr(Repeater, "_capture", capture)
    repeater = Repeater(lambda: done.append(1))
    for times in (0, 1, 16, 37, 100):
        done.clear()
        repeater.run(times)
        assert sum(done) == times
    assert sorted(captured) == [1, 16]


def test_the_bias_takes_no_place_in_a_tile(device):
    from aebgpu.kernels.triton.plan import plan_for

    assert plan_for(Shape((9, 64, 1), GAUSSIAN)).tile == 64
    assert plan_for(Shape((9, 128, 128, 1), GAUSSIAN)).sizes.tiles == 1


def test_stacks_on_their_own_streams_keep_their_workspaces_and_graphs(pretend_gpu, monkeypatch):
    """Six stacks in turn, two of each shape, whose batches grow and shrink from epoch to epoch."""
    pretend_gpu.use_real_kernels()
    for phase in ("_probe", "_step"):
        launch = functools.partial(lambda phase, work, *_: pretend_gpu._launch(phase, work, int), phase)
        monkeypatch.setattr(f"aebgpu.kernels.triton.minibatch.{phase}", launch)
    problems = [problem(shape, [200], "cuda") for shape in ODD_SHAPES[:3] * 2]
    streams = [torch.cuda.Stream() for _ in problems]
    pretend_gpu.waits.clear()
    for batch in (64, 20, 64, 33):
        for stream, (stack, visits) in zip(streams, problems, strict=True):
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                minibatch.minibatch(stack, visits, 0, batches(torch.arange(4)[None] * batch))
    assert pretend_gpu.launches["_step"] == 4 * 6 * 3
    assert pretend_gpu.launches["_probe"] == 4 * 6
    assert pretend_gpu.launches["capture"] == 2 * 6
    assert not pretend_gpu.waits


def test_kept_workspaces_are_limited(pretend_gpu, monkeypatch):
    pretend_gpu.use_real_kernels()
    monkeypatch.setattr(pretend_gpu, "_launch", lambda *_: None)
    monkeypatch.setattr("aebgpu.kernels.triton.minibatch._MOST_KEPT_BYTES", 3 * 10**6)
    for features in range(1, 30):
        minibatch.minibatch(*problem(Shape((features, 9, 1), GAUSSIAN), [200], "cuda"), 0, batches([[0, 200]]))
    assert 2.1 * 10**6 < pretend_gpu.allocated_bytes <= 3 * 10**6


@pytest.mark.parametrize("sizes", [(3, 16_384, 16, 1), (5000, 2000, 1)], ids=["large records", "many weights"])
def test_prediction_takes_little_memory_beyond_its_result(pretend_gpu, monkeypatch, sizes):
    pretend_gpu.use_real_kernels()
    monkeypatch.setattr(pretend_gpu, "_launch", lambda *_: None)
    shape = Shape(sizes, GAUSSIAN)
    weights = torch.empty(1, shape.weights, device="cuda").expand(8, -1)
    x = torch.empty(2000, sizes[0], device="cuda")
    torch.cuda.reset_peak_memory_stats()
    out = predict.predict_all(Stack(shape, weights, weights, weights), x)
    assert pretend_gpu.peak_bytes - pretend_gpu.allocated_bytes < 2**28 + out.nbytes


def test_networks_predicted_in_groups(device, monkeypatch):
    stack, visits = problem(SMALL, [9, 5, 7], device)
    together = predict.predict(stack, in_order(visits))
    monkeypatch.setattr("aebgpu.kernels.triton.predict._SCRATCH_FLOATS", 1)
    assert torch.equal(predict.predict(stack, in_order(visits)), together)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", LARGE, ids=name)
def test_large_batches(device, shape):
    bounds = torch.tensor([[0, 1, 4099], [0, 300, 300]])
    assert_same_state(trained(shape, bounds, device=device), trained(shape, bounds, dtype=torch.float64), 1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", LARGE, ids=name)
def test_graphs_equal_plain_launches(device, monkeypatch, shape):
    """Long and short graphs over growing and empty steps. So many steps amplify rounding, so the oracle is exact."""
    bounds = torch.stack([torch.arange(20) % 3 * 31, torch.arange(20) * 13]).cumsum(1)
    stack = trained(shape, bounds, turns=2, device=device)
    assert_identical(member(stack, 0), trained(shape, bounds, turns=2, alone=0, device=device))
    monkeypatch.setattr(Repeater, "run", lambda self, times: [self._step() for _ in range(times)])
    assert_identical(stack, trained(shape, bounds, turns=2, device=device))


@pytest.mark.gpu
def test_steps_do_not_wait_for_the_device(device):
    bounds = torch.arange(40)[None] * 64
    stack, visits = problem(YEAR, [39 * 64], device)
    minibatch.minibatch(stack, visits, 0, batches(bounds))
    torch.cuda.set_sync_debug_mode("error")
    try:
        minibatch.minibatch(stack, visits, 1, batches(bounds))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_identical(stack, trained(YEAR, bounds, turns=2, device=device))


@pytest.mark.gpu
def test_capture_while_another_thread_uploads(device):
    bounds, finished = torch.arange(40)[None] * 64, threading.Event()

    def upload():
        while not finished.is_set():
            with torch.cuda.stream(stream := torch.cuda.Stream()):
                torch.ones(2**18).pin_memory().to(device, non_blocking=True)
            stream.synchronize()

    uploader = threading.Thread(target=upload)
    uploader.start()
    try:
        stack = trained(YEAR, bounds, device=device)
    finally:
        finished.set()
        uploader.join()
    assert_identical(stack, trained(YEAR, bounds, device=device))


@pytest.mark.gpu
def test_prediction_past_two_billion_elements(device):
    rows = 2**31 // YEAR.sizes[0] + 1000
    if torch.cuda.mem_get_info()[0] < 10 * 2**30:
        pytest.skip("needs 10 GB of GPU memory")
    stack, visits = problem(YEAR, [100], device)
    few = visits.rows[0]._replace(first=0, count=len(visits.rows[0].x), seed=-1)
    x = torch.zeros(rows, YEAR.sizes[0], device=device)
    x[-few.count :] = few.x
    out = predict.predict(stack, Visits([few._replace(x=x, count=rows)]))
    torch.testing.assert_close(out[:, :, -few.count :], predict.predict(stack, Visits([few])))
