"""ADF's fused step against its definition, and ADF inside compiled and captured graphs."""

import copy
import gc

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import Sequential
from torch.testing import assert_close

from aebgpu import nn, optim
from aebgpu.ops.layers import adf_step
from tests.nn.checks import scrambled, seeded  # noqa: F401
from tests.tritonaot import compile_launches


def problem(rows=9, inputs=3, hidden=4, outputs=2, classes=False):
    first = nn.Linear(inputs, hidden, activation=nn.GELU())
    net = scrambled(Sequential(first, nn.Linear(hidden, hidden, bias=False), nn.ReLU(), nn.Linear(hidden, outputs)))
    if classes:
        return net, nn.CategoricalLikelihood(), torch.randn(rows, inputs), torch.randint(max(outputs, 2), (rows,))
    return net, nn.GaussianLikelihood(outputs), torch.randn(rows, inputs), torch.randn(rows, outputs)


class Training:
    def __init__(self, net, likelihood, x, y, device="cpu", dtype=torch.float32):
        self.modules = torch.nn.ModuleList(copy.deepcopy([net, likelihood])).to(device, dtype)
        self.net, self.likelihood = self.modules
        self.x = x.to(device, dtype, copy=True)
        self.y = y.to(device, dtype if y.is_floating_point() else None, copy=True)
        self.optimizer = optim.ADF(self.net, self.likelihood)
        self.absorb = self.optimizer.step

    def loss(self):
        return -self.likelihood(self.net(self.x), self.y).sum()

    def step(self):
        self.optimizer.zero_grad()
        self.loss().backward()
        self.absorb()

    def state(self):
        return torch.cat([value.flatten() for value in self.modules.state_dict().values()]).cpu().double()

    def change(self, steps=1):
        before = self.state()
        for _ in range(steps):
            self.step()
        return self.state() - before


def assert_kernel_follows_definition(use_backend, monkeypatch, backend, case):
    use_backend("torch")
    expected = Training(*case, dtype=torch.float64).change()
    training = Training(*case, use_backend(backend))
    with monkeypatch.context() as patch:
        patch.setattr(adf_step, "definition", None)
        assert_close(training.change(), expected, rtol=1e-3, atol=2e-6)


@pytest.mark.usefixtures("poisoned_memory")
@pytest.mark.parametrize("backend", ["numba", "triton"])
@pytest.mark.parametrize("shape", [(2, 1, 1, 1), (33, 32, 31, 17, True), (259, 70, 5, 1), (3, 2, 131, 3)])
def test_the_kernels_follow_the_definition(use_backend, monkeypatch, backend, shape):
    assert_kernel_follows_definition(use_backend, monkeypatch, backend, problem(*shape))


@given(st.integers(2, 150), st.tuples(*[st.integers(1, 140)] * 3), st.booleans())
def test_the_cpu_kernel_on_any_small_network(use_backend, monkeypatch, rows, widths, classes):
    torch.manual_seed(0)
    assert_kernel_follows_definition(use_backend, monkeypatch, "numba", problem(rows, *widths, classes))


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("backend", ["torch", "numba", "triton"])
def test_each_backend_refuses_the_same_steps(use_backend, backend):
    training = Training(*problem(), use_backend(backend))
    before = training.state()

    def attempt(loss, spoil=lambda: None):
        training.optimizer.zero_grad()
        loss.backward()
        spoil()
        training.optimizer.step()
        return training.optimizer.skipped_steps

    with pytest.raises(RuntimeError, match="not a mean"):
        attempt(training.loss() / 9)
    with pytest.raises(RuntimeError, match="do not clip"):
        attempt(training.loss(), lambda: torch.nn.utils.clip_grad_norm_(training.net.parameters(), 0.01))
    for parameter in (training.net[0].weight, training.net[0].weight_log_var, training.net[3].bias_log_var):
        with pytest.warns(RuntimeWarning, match="not finite"):
            skipped = attempt(training.loss(), lambda p=parameter: p.grad.view(-1)[-1:].fill_(torch.inf))
    assert skipped == 3
    assert torch.equal(training.state(), before)


def test_a_graph_that_saved_the_old_weights_notices_the_kernels_write():
    training = Training(*problem())
    stale = training.loss()
    training.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


@pytest.mark.parametrize("shape", [(9, 3, 4, 2), (2, 1, 1, 1, True)])
@pytest.mark.exhaustive
def test_the_triton_kernels_compile(use_backend, shape):
    training = Training(*problem(*shape), use_backend("triton"))
    training.loss().backward()
    kernels = compile_launches(training.optimizer.step, [80 if shape[0] == 2 else 90])
    assert {kernel.name for kernel in kernels} == {"_propose", "_slopes_along", "_judge", "_absorb"}
    assert [(kernel.name, kernel.spilled) for kernel in kernels if kernel.spilled] == []


def compiled(case, backend):
    torch.compiler.reset()
    training = Training(*case)
    training.loss = torch.compile(training.loss, fullgraph=True, backend=backend)
    training.absorb = torch.compile(training.optimizer.step, fullgraph=True, backend=backend)
    return training


def sequences():
    layers = [nn.Embedding(7, 4, padding_idx=0), nn.Conv1d(5, 3, 2), nn.LayerNorm(3), nn.Mean(1), nn.Linear(3, 3)]
    return scrambled(Sequential(*layers)), nn.CategoricalLikelihood(), torch.randint(7, (6, 5)), torch.randint(3, (6,))


@pytest.mark.parametrize("make", [problem, lambda: problem(rows=1, outputs=1), sequences])
def test_forward_backward_and_step_compile_whole(make):
    case = make()
    trainings = compiled(case, "aot_eager"), Training(*case)
    for training in trainings:
        training.x = case[2]
    first = trainings[0].change()
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_close(first + trainings[0].change(2), trainings[1].change(3), rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("classes", [False, True])
def test_bad_targets_in_a_compiled_step_change_nothing(classes):
    training = compiled(problem(classes=classes), "aot_eager")
    training.y[3] = 2 if classes else torch.inf
    assert not training.change().any()
    with pytest.warns(RuntimeWarning, match="not finite"):
        assert training.optimizer.skipped_steps == 1


def test_a_compiled_step_has_its_refusal_raised_by_the_next_zero_grad():
    training = compiled(problem(), "eager")
    (training.loss() / 9).backward()
    training.absorb()
    with pytest.raises(RuntimeError, match="not a mean"):
        training.optimizer.zero_grad()


def test_a_compiled_function_may_hold_the_whole_step():
    case = problem()
    torch.compiler.reset()
    training = Training(*case)
    training.step = torch.compile(training.step, backend="aot_eager")
    assert_close(training.change(2), Training(*case).change(2), rtol=1e-3, atol=1e-5)


def test_layers_stop_writing_when_their_optimizer_is_gone():
    net = problem()[0]
    first = optim.ADF(net)
    second = optim.ADF(net)
    del first
    gc.collect()
    assert net[0].tape_key()
    del second
    gc.collect()
    assert not net[0].tape_key()


def test_on_a_gpu_only_the_first_step_waits(pretend_gpu):
    pretend_gpu.use_real_kernels(self_checks=False)
    training = Training(*problem(), pretend_gpu.device)
    training.step()
    waits = pretend_gpu.waits.copy()
    training.loss().backward()
    training.optimizer.zero_grad()
    training.step()
    assert pretend_gpu.waits == waits


@pytest.mark.gpu
@pytest.mark.parametrize("classes", [False, True])
def test_a_whole_step_is_captured_and_skips_what_is_not_finite(classes):
    case = problem(classes=classes)
    training = Training(*case, "cuda")
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        first = training.change()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        training.step()
    training.step = graph.replay
    assert_close(first + training.change(2), Training(*case).change(3), rtol=1e-3, atol=1e-5)
    training.x[0] = torch.nan
    assert not training.change().any()
    with pytest.warns(RuntimeWarning, match="not finite"):
        assert training.optimizer.skipped_steps == 1
