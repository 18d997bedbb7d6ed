"""A GPU that cannot run a kernel, or runs it wrongly, is found out before any result comes from it."""

import copy
import re
import sys
import warnings
from pkgutil import resolve_name, walk_packages

import numpy as np
import pytest
import torch
from sklearn.datasets import load_diabetes
from torch.utils.checkpoint import checkpoint
from triton.runtime.jit import KernelInterface

from aebgpu import PBPRegressor, cli, linalg, nn, ops
from aebgpu.kernels.cuda import runtime
from aebgpu.kernels.stack import GAUSSIAN, Shape
from aebgpu.ops import backend, cost, devices, selfcheck
from aebgpu.ops.catalogue import OPERATIONS
from tests.emulation import cards, tensors

pytestmark = pytest.mark.filterwarnings("error:aebgpu")


@pytest.fixture
def machine(pretend_gpu):
    pretend_gpu.use_real_kernels(self_checks=True)
    pretend_gpu.attract_all_work()
    return pretend_gpu


def raising(error):
    def fail(*_arguments, **_options):
        raise error

    return fail


def cupy_13(_machine, monkeypatch):
    monkeypatch.setattr(sys.modules["cupy"], "__version__", "13.6.0")
    return r'cupy 13.6.0 is too old. Run `pip install cupy-cuda13x">=14"`'


def no_cupy(_machine, monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    return r"cupy does not load .* Run `pip install cupy-cuda13x"


def no_c_compiler(_machine, monkeypatch):
    monkeypatch.setattr(KernelInterface, "__getitem__", raising(RuntimeError("Failed to find C compiler.")))
    monkeypatch.setenv("CC", "absent-compiler")
    return r"Failed to find C compiler.*Install gcc"


def unsupported_card(machine, monkeypatch):
    machine.card = cards.T4._replace(name="V100", minor=0)
    monkeypatch.setattr(runtime, "launch", raising(Exception("nvrtc: error: invalid value for --gpu-architecture")))
    return r"--gpu-architecture.*V100 has compute capability 7.0. Use a card of 7.5 or later"


def rocm(_machine, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    return r"ROCm.*NVIDIA"


def forked_process(_machine, monkeypatch):
    monkeypatch.setattr(torch.cuda, "current_device", raising(RuntimeError("you must use the 'spawn' start method")))
    return r"CUDA does not start .*'spawn'"


def wrong_numbers(_machine, monkeypatch):
    def launch(kernel, *arguments, real=runtime.launch, **options):
        real(kernel._replace(definitions=kernel.definitions + "\n#define fmin fmax\n"), *arguments, **options)

    monkeypatch.setattr(runtime, "launch", launch)
    return r"kernel for minibatch gives wrong numbers on cuda:0 .* `aebgpu info`"


FAULTS = [cupy_13, no_cupy, no_c_compiler, unsupported_card, rocm, forked_process, wrong_numbers]


@pytest.mark.parametrize("fault", FAULTS)
def test_auto_trains_on_the_cpu_after_one_warning_and_cuda_names_the_cure(machine, monkeypatch, fault):
    message = fault(machine, monkeypatch)
    x, y = load_diabetes(return_X_y=True)

    def predictions(device):
        return PBPRegressor(5, device=device, n_epochs=1, n_estimators=1, random_state=0).fit(x, y).predict(x[:9])

    with pytest.warns(RuntimeWarning, match=f"running on the CPU.*{message}") as caught:
        results = [predictions("auto"), predictions("auto")]
    assert len(caught) == 1
    np.testing.assert_allclose(results, [predictions("cpu")] * 2, rtol=1e-4)
    with pytest.raises(RuntimeError, match=f"device='cuda', but .*{message}.*or pass device='cpu'"):
        predictions("cuda")


def test_every_operation_with_a_gpu_kernel_has_a_trial():
    modules = [resolve_name(each.name) for each in walk_packages(ops.__path__, "aebgpu.ops.")]
    found = [module.OPERATION for module in modules if hasattr(module, "OPERATION")]
    assert (
        {each.name for each in found if each.trial}
        == {each.name for each in found}
        == {each.name for each in OPERATIONS}
    )


def verdicts(operation, device):
    return [selfcheck.verdict(operation, device, each) for each in operation.kernels[operation.gpu_backend]]


@pytest.mark.parametrize("operation", OPERATIONS, ids=lambda operation: operation.name)
def test_sound_kernels_pass_with_room_to_spare(gpu, operation):
    for verdict in verdicts(operation, gpu):
        assert verdict.failure is None
        assert verdict.error < 3e-5


@pytest.mark.usefixtures("poisoned_memory")
@pytest.mark.parametrize("operation", OPERATIONS, ids=lambda operation: operation.name)
def test_kernels_that_do_nothing_fail(machine, monkeypatch, operation):
    monkeypatch.setattr(machine, "_launch", lambda *_: None)
    for verdict in verdicts(operation, machine.device):
        assert "gives wrong numbers" in verdict.failure


def test_each_kernel_is_checked_once_a_device_and_only_if_it_is_needed(machine):
    prediction = [cost.Work(Shape((3, 4, 1), GAUSSIAN), 1, 1)]
    devices.resolve_device("cuda:1", work=prediction)
    first = machine.launches.copy()
    assert "sweep" not in first
    assert machine.contexts == {1}
    devices.resolve_device("cuda:1", work=prediction)
    assert machine.launches == first
    devices.resolve_device("cuda:0", work=prediction)
    assert machine.launches == first + first


@pytest.mark.parametrize(("batch_size", "checked"), [(None, "minibatch"), (1, "sweep")])
def test_a_fit_checks_only_its_own_way_of_learning(machine, batch_size, checked):
    devices.resolve_device("cuda", work=[cost.Work(Shape((3, 4, 1), GAUSSIAN), 1, 1, 1, batch_size)])
    assert {name for name, *_ in selfcheck._verdicts} & {"minibatch", "sweep"} == {checked}
    assert machine.launches["capture"] == (2 if checked == "minibatch" else 0)


def test_a_full_gpu_is_not_taken_for_a_broken_one(machine):
    machine.limit_memory(0)
    with pytest.raises(torch.OutOfMemoryError):
        devices.resolve_device("cuda")
    machine.limit_memory(2**30)
    assert backend.choose(devices.FOR_TRAINING[0], machine.device, torch.float32).backend == "cuda"


def test_the_layers_and_linalg_fall_back_to_their_definitions(machine, monkeypatch):
    def launch(_name, arguments, _run):
        for tensor in tensors.tensors_in(arguments):
            if tensor.is_floating_point():
                tensor.detach().zero_()

    monkeypatch.setattr(machine, "_launch", launch)
    torch.manual_seed(0)
    layer = nn.LinearReLU(4, 3)
    x = torch.randn(4, 4)
    calls = {
        "linear layers": lambda x: copy.deepcopy(layer).to(x.device)(x).mean,
        "eigh": lambda x: linalg.eigh(x @ x.T).eigenvalues,
        "kron_penalty": lambda x: linalg.kron_penalty([x], [x @ x.T], [x.T @ x]),
    }
    for name, call in calls.items():
        with pytest.warns(RuntimeWarning, match=f"plain torch.*{name} gives wrong numbers") as caught:
            results = [call(x.cuda()), call(x.cuda())]
        assert len(caught) == 1
        assert results[1].is_cuda
        torch.testing.assert_close(results[1].cpu(), call(x))


@pytest.mark.parametrize(
    "call",
    [
        torch.inference_mode()(lambda layer, x: layer(x)),
        torch.autocast("cpu", torch.bfloat16)(lambda layer, x: layer(x)),
        lambda layer, x: checkpoint(lambda x: layer(x).mean, x, use_reentrant=False).sum().backward(),
    ],
    ids=["inference mode", "autocast", "checkpoint"],
)
def test_the_callers_settings_do_not_reach_the_check(machine, call):
    layer = nn.LinearReLU(4, 3).cuda()
    random_state = torch.get_rng_state()
    call(layer, torch.ones(2, 4, device="cuda"))
    assert [verdict.failure for verdict in selfcheck._verdicts.values()] == [None]
    assert torch.equal(torch.get_rng_state(), random_state)


def test_an_unchecked_kernel_is_not_captured(machine, monkeypatch):
    x = torch.eye(3, device="cuda")
    with monkeypatch.context() as capturing:
        capturing.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
        with pytest.warns(RuntimeWarning, match="once before capturing"):
            linalg.eigh(x)
    assert not machine.launches
    linalg.eigh(x)
    assert machine.launches["eigh"] == 2


def test_info_reports_the_card_and_every_check(machine, capsys):
    assert cli.main(["info"]) == 0
    report = capsys.readouterr().out
    assert "GPU 0: H100, compute capability 9.0" in report
    assert re.search(r"triton \d", report)
    for operation in OPERATIONS:
        assert re.search(f"^{operation.name} +{operation.gpu_backend} .*passed", report, re.MULTILINE)


@pytest.mark.parametrize(("device", "status"), [("auto", 0), ("cuda", 1)])
@pytest.mark.parametrize("fault", [no_c_compiler, rocm])
def test_info_reports_a_failure_in_full(machine, monkeypatch, capsys, fault, device, status):
    message = fault(machine, monkeypatch)
    with warnings.catch_warnings(action="error"):
        assert cli.main(["info", "--device", device]) == status
    report = capsys.readouterr().out
    assert re.search(f"^minibatch +torch .*{message}", report, re.MULTILINE)
    assert ("Traceback" in report) == (fault is no_c_compiler)
