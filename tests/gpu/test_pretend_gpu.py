"""The pretend GPU catches what it claims to."""

import copy
import threading

import pytest
import torch

from aebgpu.kernels.activation import Activation
from aebgpu.kernels.triton import activation


def test_tensors_keep_their_device(pretend_gpu):
    x = torch.ones(3, device="cuda:1")
    made = [x + 1, x[1:], x.new_zeros(2), x.new_tensor([1]), torch.ones(1).to(x), copy.deepcopy(x), x.diag().det()]
    assert {str(tensor.device) for tensor in made} == {"cuda:1"}
    assert torch.zeros_like(x, device="cpu").is_cpu
    assert x.cpu().numpy().tolist() == x.tolist() == [1, 1, 1]
    assert pretend_gpu.contexts == {1}


def test_gradients_return_to_their_device(pretend_gpu):
    x = torch.ones(3, requires_grad=True)
    x.cuda()[1:].square().sum().backward()
    assert x.grad.numpy().tolist() == [0, 2, 2]


@pytest.mark.parametrize(
    "mistake",
    [
        lambda x: x + torch.ones(3),
        lambda x: x * x.to("cuda:1"),
        lambda x: torch.cat([x, torch.ones(1)]),
        lambda x: torch.zeros(()).add_(x.sum()),
        lambda x: torch.ones(3)[x.long()],
        lambda x: x.numpy(),
        lambda x: activation.activate([x, torch.ones(3)], [], [x, x], Activation("relu"), None),
        lambda x: torch.randn(3, device=x.device, generator=torch.Generator()),
    ],
)
def test_a_cpu_tensor_in_a_gpu_operation_raises(pretend_gpu, mistake):
    with pytest.raises((RuntimeError, TypeError, ValueError), match="cuda"):
        mistake(torch.ones(3, device="cuda"))


def test_waits_are_counted_by_line(pretend_gpu):
    x = torch.ones(3, device="cuda") * torch.tensor(2.0) + torch.ones(3).to("cuda", non_blocking=True)
    assert not pretend_gpu.waits
    for wait in (x[0].item, x.tolist, x.cpu, x.nonzero, torch.ones(1).cuda, torch.cuda.synchronize):
        wait()
    assert list(pretend_gpu.waits.values()) == [6]
    assert next(iter(pretend_gpu.waits)).startswith("tests/gpu/test_pretend_gpu.py:")


def test_other_threads_see_it_too(pretend_gpu):
    made = []
    thread = threading.Thread(target=lambda: made.append(torch.ones(1, device="cuda") + 1))
    thread.start()
    thread.join()
    assert made[0].is_cuda


def test_streams_must_wait_for_each_other(pretend_gpu):
    x = torch.ones(3, device="cuda")
    side = torch.cuda.Stream()
    with torch.cuda.stream(side), pytest.raises(RuntimeError, match="without waiting"):
        x.sum()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        x.sum()
    with pytest.raises(RuntimeError, match="without waiting"):
        x.add_(1)
    torch.cuda.current_stream().wait_event(side.record_event())
    assert x.add_(1).tolist() == [2, 2, 2]


def test_memory_must_outlive_its_use_by_another_stream(pretend_gpu):
    side = torch.cuda.Stream()

    def lend(recorded):
        x = torch.ones(3, device="cuda")
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            x.sum()
        if recorded:
            x.record_stream(side)

    lend(recorded=True)
    lend(recorded=False)
    with pytest.raises(RuntimeError, match="record_stream"):
        torch.ones(3, device="cuda")


def test_memory_is_counted_and_limited(pretend_gpu):
    pretend_gpu.limit_memory(1000)
    torch.empty(200, device="cuda")
    kept = torch.empty(100, device="cuda")
    assert (pretend_gpu.allocated_bytes, pretend_gpu.peak_bytes) == (kept.nbytes, 800)
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(200, device="cuda")
