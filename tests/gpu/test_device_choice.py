import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.datasets import load_diabetes

from aebgpu import PBPRegressor, fit_many, linalg, load, nn
from aebgpu.kernels.stack import GAUSSIAN, HETEROSCEDASTIC, SOFTMAX, Shape, Visits
from aebgpu.ops import cost
from aebgpu.ops.cost import Work
from aebgpu.ops.devices import resolve_device
from aebgpu.ops.pbp.minibatch import minibatch
from aebgpu.ops.pbp.predict import predict
from aebgpu.ops.pbp.sweep import sweep
from tests.emulation import cards
from tests.networks import batches, problem, shapes

SMALL = Shape((13, 50, 1), GAUSSIAN)
YEAR = Shape((90, 100, 2), HETEROSCEDASTIC)
VIEWS = [Shape(sizes, HETEROSCEDASTIC) for sizes in [(30, 47, 2), (30, 47, 47, 2), (200, 47, 47, 2)]]
LARGE_FIT = [Work(YEAR, 8, 463_715, 40)]


@pytest.mark.parametrize(
    ("work", "cores", "expected"),
    [
        pytest.param([Work(SMALL, 1, 500, 40, 1)], 1, "cpu", id="a small fit"),
        pytest.param([Work(SMALL, 1, 10**6, 40, 1)], 1, "cpu", id="one small network, however many rows"),
        pytest.param([Work(SMALL, 200, 10**5, 40, 1)], 8, "cuda", id="many small networks"),
        pytest.param([Work(SMALL, 200, 10**4, 40, 1)], 8, "cpu", id="compiling the sweep would take longer"),
        pytest.param([Work(SMALL, 8, 10**5, 40, 1)], 8, "cpu", id="a core for each network"),
        pytest.param(LARGE_FIT, 64, "cuda", id="minibatches"),
        pytest.param([Work(shape, 8, 10**4, 40) for shape in VIEWS], 4, "cuda", id="several stacks"),
        pytest.param([Work(Shape((784, 400, 400, 10), SOFTMAX), 8, 2000, 40)], 8, "cuda", id="wide networks"),
        pytest.param([Work(YEAR, 8, 1)], 1, "cpu", id="predicting one row"),
        pytest.param([Work(YEAR, 8, 10**7)], 8, "cuda", id="predicting many"),
        pytest.param([Work(Shape((500, 4, 1), GAUSSIAN), 1, 10**8)], 8, "cpu", id="the upload would take longer"),
    ],
)
def test_auto_takes_the_quicker_device(pretend_gpu, monkeypatch, work, cores, expected):
    monkeypatch.setattr(torch, "get_num_threads", lambda: cores)
    assert resolve_device("auto", work=work).type == expected


def test_a_smaller_card_takes_less_work(pretend_gpu, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 32)
    work = [Work(SMALL, 1320, 10**5, 40, 1)]
    pretend_gpu.card = cards.T4
    assert resolve_device("auto", work=work).type == "cpu"
    pretend_gpu.card = cards.H100
    assert resolve_device("auto", work=work).type == "cuda"


def test_a_small_fit_leaves_the_driver_unstarted(pretend_gpu, tmp_path):
    """A forked child could not use the GPU otherwise."""
    x, y = load_diabetes(return_X_y=True)
    model = PBPRegressor(n_epochs=2).fit(x, y).partial_fit(x, y)
    model.save(tmp_path / "model")
    for each in (load(tmp_path / "model"), *fit_many(model, (x, y))):
        each.predict(x)
    assert not pretend_gpu.has_started_driver
    assert not pretend_gpu.contexts


def test_data_on_a_gpu_stay_there(pretend_gpu):
    second = torch.device("cuda", 1)
    assert resolve_device("auto", second, [Work(SMALL, 1, 1)]) == second
    assert resolve_device("auto", torch.device("cpu"), [Work(SMALL, 1, 1)]).type == "cpu"


def test_a_named_device_is_taken_whatever_the_data_and_the_work(pretend_gpu):
    assert resolve_device("cpu", pretend_gpu.device, LARGE_FIT) == torch.device("cpu")
    assert resolve_device("cuda:1", pretend_gpu.device, [Work(SMALL, 1, 1)]) == torch.device("cuda", 1)
    with torch.cuda.device(1):
        assert resolve_device("cuda") == resolve_device("auto") == torch.device("cuda", 1)
    with pytest.raises(RuntimeError, match="sees 2 CUDA GPUs"):
        resolve_device("cuda:2")


@pytest.mark.parametrize("request_", ["gpu", "mps", "cuda:", "cuda:-1", "cuda:first", 0, None])
def test_other_names_are_refused(request_):
    with pytest.raises(ValueError, match="'cuda:N'"):
        resolve_device(request_)


@given(shapes(), st.integers(1, 1024), st.integers(1, 10**9), st.integers(0, 100), st.sampled_from([1, 64, None]))
def test_more_work_never_takes_less_time(shape, networks, rows, epochs, batch_size):
    work = Work(shape, networks, rows, epochs, batch_size)
    for seconds in (cost.cpu_seconds, cost.gpu_seconds):
        alone = seconds([work], 16)
        assert 0 < alone <= min(seconds([work, work], 16), seconds([work._replace(networks=2 * networks)], 16))
        assert seconds([work], 32) <= alone


@pytest.mark.parametrize("elsewhere", ["cpu", "cuda:1"])
@pytest.mark.parametrize("part", ["x", "y", "weight"])
def test_rows_on_another_device_get_an_error_that_names_both(pretend_gpu, part, elsewhere):
    stack, visits = problem(SMALL, [3, 3], "cuda:0")
    near, far = visits.rows
    visits = Visits([near, far._replace(**{part: getattr(far, part).to(elsewhere)})])
    for call in (
        lambda: sweep(stack, visits, 0, torch.tensor([3, 3]), torch.zeros(2, dtype=torch.int64, device="cuda")),
        lambda: minibatch(stack, visits, 0, batches([[0, 3], [0, 3]])),
        lambda: predict(stack, visits),
    ):
        with pytest.raises(ValueError, match=f"on {elsewhere}, but the networks are on cuda:0"):
            call()
    assert not pretend_gpu.launches


@pytest.mark.parametrize(("own", "other"), [("cuda:0", "cpu"), ("cpu", "cuda:0"), ("cuda:0", "cuda:1")])
def test_the_layers_and_linalg_name_both_devices_too(pretend_gpu, own, other):
    near = torch.eye(3, device=own)
    far = torch.eye(3, device=other)
    for call in (
        lambda: nn.LinearReLU(3, 2).to(own)(far),
        lambda: nn.Gaussian(near, far),
        lambda: linalg.kron_penalty([near], [near], [far]),
        lambda: linalg.inv_threshold([near, far], 1.0),
    ):
        with pytest.raises((ValueError, TypeError, RuntimeError), match=f"{own}.*{other}|{other}.*{own}"):
            call()
